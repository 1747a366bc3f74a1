"""Runs a command line in a terminal that the test holds, as a user's would be."""

import os
import subprocess
import termios
import threading
from contextlib import suppress

from tests.support import wait_until


class Screen:
    def __init__(self, daemon, command_line, env=None, size=(24, 80)):
        self.fd, slave = os.openpty()
        self.resize(*size)
        self.device = os.fstat(slave).st_dev
        self.first_settings = termios.tcgetattr(self.fd)
        self._shown = bytearray()
        with open(slave, "r+b", 0) as terminal:
            self._process = subprocess.Popen(
                ["env", "--default-signal", "setsid", "--ctty", "bash", "-c", command_line],
                env=daemon.env | {"TERM": "xterm"} | (env or {}),
                cwd=daemon.project,
                stdin=terminal,
                stdout=terminal,
                stderr=terminal,
            )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process.poll() is None:
            os.killpg(self._process.pid, 9)
        self.exit_code()
        os.close(self.fd)

    @property
    def text(self):
        return self._shown.decode(errors="replace")

    def wait_for(self, text):
        with suppress(TimeoutError):
            wait_until(lambda: text in self.text or not self._reader.is_alive())
        assert text in self.text, self.text[-3000:]

    def wait_for_keys(self):
        """Until the program takes each key as it is typed."""
        wait_until(lambda: not termios.tcgetattr(self.fd)[3] & termios.ICANON)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def type_until(self, key, is_done):
        """For a program that ignores a key which comes too soon."""

        def has_worked():
            self.type(key)
            return is_done()

        wait_until(has_worked)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.fd, (rows, columns))

    def exit_code(self):
        code = self._process.wait(60)
        self._reader.join(60)
        return code

    def _read(self):
        with suppress(OSError):
            while chunk := os.read(self.fd, 65536):
                self._shown += chunk
