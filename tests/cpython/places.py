"""Where a module of CPython's tests runs: outside, or on a back end in scratch or in a project."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandboxd.changes.store import remove
from tests.cpython.interpreter import NAME

BACKENDS = ("process", "landlock", "container")
DIRECTORIES = ("scratch", "project")
DRIVER = Path(__file__).with_name("driver.py")
MODULE_SECONDS = 3600
_SEVERITY = ("crashed", "skipped", "passed", "failed")

interrupted = threading.Event()


def config(prefix, engine):
    """The built-in profiles, with the interpreter and room for the largest tests."""
    lines = [engine.config if engine else "[daemon]", "drain_time = 0.1"]
    for backend in BACKENDS if engine else BACKENDS[:-1]:
        for directory, base in zip(DIRECTORIES, ("default", "project"), strict=True):
            lines += [
                f'[profiles.{backend}-{directory}]\nextends = "{base}"\nbackend = "{backend}"',
                f'image = "{engine.image}"' if backend == "container" else "",
                f'read = ["{prefix}", "{DRIVER}"]',
                f'limits = {{ time = {MODULE_SECONDS}, cpu_time = "4h", memory = "8GiB", '
                'processes = 4096, scratch = "8GiB", output = "64MiB" }',
            ]
    return "\n".join(lines)


@dataclass
class Place:
    name: str  # "outside", or a profile of `config`
    prefix: Path
    daemon: object
    test_seconds: float

    def results(self, module, skip, only=None):
        """{test: [result, detail]} and a log. After a test that hangs or crashes, the rest run."""
        results, log = {}, b""
        while True:
            order = {"module": module, "only": only, "skip": [*skip, *results]}
            events, said = self._run(json.dumps(order | {"seconds": self.test_seconds}).encode())
            known, log = len(results), log + said
            lines = list(map(json.loads, events.splitlines()))
            for test, result, detail in filter(None, lines):
                before = results.get(test, ["crashed"])[0]
                if _SEVERITY.index(result) >= _SEVERITY.index(before):
                    results[test] = [result, detail]
            if None in lines:
                return results, log
            if len(results) == known:
                return results | {module: ["crashed", said[-1500:].decode(errors="replace")]}, log

    def _run(self, order):
        argv = [str(self.prefix / "bin" / NAME), "-P", str(DRIVER)]
        # Short, for the sake of the tests' unix sockets.
        project = Path(tempfile.mkdtemp(prefix="p"))
        (project / "t").mkdir()
        try:
            if self.name == "outside":
                return self._run_outside(argv, order, project)
            env = {"TMPDIR": f"{project}/t"} if self.name.endswith("project") else {}
            with self.daemon.client(project=project, start=False) as client:
                done = client.run(argv, stdin=order, profile=self.name, env=env)
            if interrupted.is_set():
                raise InterruptedError
            backend = done.report.enforced and done.report.enforced.backend
            assert backend == self.name.partition("-")[0], done.report
            return done.stdout, done.stderr + "\n".join(done.report.notes()).encode()
        finally:
            remove(project)

    def _run_outside(self, argv, order, project):
        env = {name: self.daemon.env[name] for name in ("HOME", "LANG")}
        env |= {"PATH": "/usr/local/bin:/usr/bin:/bin", "TMPDIR": f"{project}/t"}
        # Files, since a process that a test leaves behind would hold a pipe open.
        with tempfile.TemporaryFile("ab+") as events, tempfile.TemporaryFile("ab+") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": events, "stderr": log}
            with subprocess.Popen(
                argv, cwd=project, env=env, start_new_session=True, **streams
            ) as process:
                try:
                    with process.stdin:
                        process.stdin.write(order)
                    deadline = time.monotonic() + MODULE_SECONDS
                    while process.poll() is None and time.monotonic() < deadline:
                        if interrupted.wait(0.05):
                            raise InterruptedError
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            events.seek(0), log.seek(0)
            return events.read(), log.read()
