"""Runs cases, on the user's daemon or on a throwaway one with a config of its own."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from sandboxd.admin.tuning.cases import Case, Run
from sandboxd.base.errors import DeniedError, HostError, UnknownToolError
from sandboxd.base.pathnames import literal
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Outcome, Report
from sandboxd.client.blocking import Client
from sandboxd.client.connector import converted_errors
from sandboxd.client.results import ToolError
from sandboxd.client.starter import listener
from sandboxd.config import loading
from sandboxd.config.files import write_text
from sandboxd.config.layers import merge
from sandboxd.config.toml_writer import toml_table
from sandboxd.rpc.v1.sandboxd_pb2 import ConnectRequest

_MAX_OUTPUT = 4 * 1024**2
# A daemon that ends with us, even if we are killed. With `preexec_fn` this process would fork, and
# grpcio's fork handler aborts such a child now and then.
_SERVE = """\
import ctypes, os, signal
from sandboxd.cli import main
ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG
if os.getppid() == {parent}:
    main()
"""


class TemporaryDaemon:
    """A throwaway daemon for trying a config. It shares only the ceiling and the packages."""

    def __init__(self, real: Dirs, dirs: Dirs) -> None:
        self._real, self.dirs = real, dirs

    @classmethod
    @contextmanager
    def open(cls, real: Dirs) -> Iterator["TemporaryDaemon"]:
        real.create()
        with tempfile.TemporaryDirectory(prefix="trial-", dir=real.state) as directory:
            dirs = Dirs.under(directory)
            dirs.create()
            (real.state / "packages").mkdir(0o700, exist_ok=True)
            (dirs.state / "packages").symlink_to(real.state / "packages")
            with _serving(dirs):
                yield cls(real, dirs)

    def configure(self, data: Mapping[str, Any]) -> None:
        """Replaces its config. Raises ConfigError."""
        own = (self._real.config, self._real.state, self._real.runtime)
        hidden = {"profiles": {"default": {"deny_paths": [literal(str(path)) for path in own]}}}
        text = toml_table("", merge([data, hidden]))
        loading.load(self.dirs.config, text)  # the daemon would ignore an invalid one
        write_text(self.dirs.config, text)


@contextmanager
def _serving(dirs: Dirs) -> Iterator[None]:
    environment = os.environ | {"SANDBOXD_HOME": str(dirs.config_dir), "NOTIFY_SOCKET": ""}
    command = [sys.executable, "-P", "-c", _SERVE.format(parent=os.getpid()), "serve"]
    with (
        dirs.log.open("wb") as log,
        subprocess.Popen(
            command,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as daemon,
    ):
        try:
            while listener(dirs) is None:
                if daemon.poll() is not None:
                    said = dirs.log.read_text(errors="replace")[-2000:]
                    raise HostError(f"the daemon for the trial did not start: {said}")
                time.sleep(0.02)
            yield
        finally:
            daemon.terminate()


class _McpHost(Client):
    """Holds a connection open as an MCP host does, so that a server can keep state for it."""

    @contextmanager
    def connected(self, server: str | None) -> Iterator["_McpHost"]:
        done = threading.Event()

        def requests() -> Iterator[ConnectRequest]:
            yield ConnectRequest(caller=self._caller)
            done.wait()

        self._caller.only_server = server or ""
        try:
            self._connector.ensure()
            with converted_errors():
                responses = self._stub.Connect(requests())
                self._caller.connection_id = next(responses).connection_id
            yield self
        finally:
            done.set()
            self.close()


def run_cases(
    cases: Iterable[Case], project: str, trial: TemporaryDaemon | None, *, explain: bool = False
) -> Iterator[Run]:
    """Runs the cases in order, with one connection for each client and server."""
    home = trial.dirs.config_dir if trial else None
    hosts: dict[tuple[str | None, str | None], _McpHost] = {}
    with ExitStack() as stack:
        for written in cases:
            case, key = written.within(project), (written.client, written.server)
            try:
                if key not in hosts:
                    host = _McpHost(
                        name=case.client, project=project, home=home, start=not trial, address=""
                    )
                    hosts[key] = stack.enter_context(host.connected(case.server))
                yield _run(hosts[key], case, explain or case.expects_file_denial)
            except (DeniedError, UnknownToolError) as error:  # as the audit record has these
                yield Run(case, Report("", Outcome.DENIED, reason=str(error)), "")
            except ToolError as error:
                yield Run(case, error.report or Report("", Outcome.FAILED), str(error))


def _run(client: Client, case: Case, explain: bool) -> Run:
    if case.tool:
        result = client.call(case.tool, case.arguments, explain=explain)
        return Run(case, result.report, result.text or json.dumps(result.structured_content))
    output = bytearray()

    def keep(chunk: bytes) -> None:
        output.extend(chunk)
        del output[:-_MAX_OUTPUT]

    ran = client.run(
        case.command, profile=case.profile, explain=explain, on_stdout=keep, on_stderr=keep
    )
    return Run(case, ran.report, output.decode(errors="replace"))
