"""A real daemon in directories of its own."""

import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

import sandboxd
from sandboxd.base.paths import Dirs
from tests.support import wait_until

# Where `python` and `sandboxd` are, as in an activated virtual environment.
BIN = Path(sys.executable).parent


class Daemon:
    """Leaving the `with` block stops it, checks its log for tracebacks and removes its files."""

    def __init__(self):
        self._root = Path(tempfile.mkdtemp(prefix="sandboxd-"))
        self.sandboxd_home = self._root / "sandboxd"
        self.home = self._root / "home"
        self.project = self._root / "project"
        for directory in (self.sandboxd_home, self.home, self.project):
            directory.mkdir()
        self.env = {
            "SANDBOXD_HOME": str(self.sandboxd_home),
            "HOME": str(self.home),
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin:{os.environ['PATH']}",
            "LANG": "C.UTF-8",
        }
        with mock.patch.dict(os.environ, self.env):
            self.dirs = Dirs.find()
        self._process = None
        self._clients = []
        self._log_checked = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.close_clients()
            self.stop()
            self.check_log()
        finally:
            shutil.rmtree(self._root, ignore_errors=True)

    def configure(self, toml):
        """Replaces the config. A running daemon reads it on its next request."""
        draft = self.dirs.config.with_suffix(".new")
        draft.write_text(textwrap.dedent(toml))
        draft.replace(self.dirs.config)

    def start(self):
        """Runs `sandboxd serve` and waits until it listens."""
        self.dirs.create()
        with self.dirs.log.open("ab") as log:
            self._process = subprocess.Popen(
                [BIN / "sandboxd", "serve"],
                env=self.env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(lambda: self.pid or self._process.poll() is not None)
        assert self.pid, f"the daemon did not start:\n{self.log()}"
        return self

    @property
    def pid(self):
        """Of whoever listens on the socket, so also of a daemon started on demand; or None."""
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(self.dirs.socket)):
                return None
            credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return struct.unpack("3i", credentials)[0]

    def stop(self):
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def _end(self, signum):
        started, self._process = self._process, None
        pids = {self.pid, started.pid if started and started.poll() is None else None} - {None}
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                process.send_signal(signum)
                try:
                    # The first thread is a zombie while the others still hold the lock and socket.
                    wait_until(lambda p=process: p.status() == "zombie" and p.num_threads() == 1)
                except TimeoutError:
                    process.kill()
                    raise
        if started:
            started.wait()

    def cli(self, *args, input=None, cwd=None, env=None, timeout=120):
        """Runs `sandboxd ARGS`. Its output is text, unless `input` is bytes. `env` adds."""
        return subprocess.run(
            [BIN / "sandboxd", *map(str, args)],
            input=input or (b"" if isinstance(input, bytes) else ""),
            text=not isinstance(input, bytes),
            cwd=cwd or self.project,
            env=self.env | (env or {}),
            capture_output=True,
            timeout=timeout,
        )

    def client(self, **options):
        """A `sandboxd.Client` of this daemon, closed after the test."""
        options = {"home": self.sandboxd_home, "project": self.project} | options
        with mock.patch.dict(os.environ, PATH=self.env["PATH"]):
            client = sandboxd.Client(**options)
        self._clients.append(client)
        return client

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def run(self, argv, **options):
        with self.client() as client:
            return client.run([str(word) for word in argv], **options)

    def sh(self, script, **options):
        return self.run(["sh", "-c", textwrap.dedent(script)], **options)

    def call(self, tool, arguments=None, **options):
        with self.client() as client:
            return client.call(tool, arguments or {}, **options)

    def forget_write_grants(self):
        """It distrusts links and settings in a tree that was ever writable, in later tests too."""
        for note in self.dirs.state.glob("write-grants/*"):
            note.unlink()

    def log(self):
        return self.dirs.log.read_text(errors="replace") if self.dirs.log.exists() else ""

    def check_log(self):
        """Fails on a traceback logged since the last check."""
        log = self.log()
        new, self._log_checked = log[self._log_checked :], len(log)
        assert "Traceback (most recent call last)" not in new, new
