"""A pseudo-terminal of a sandbox's own. The caller's terminal device never goes in."""

import errno
import os
import re
import termios
from contextlib import ExitStack, suppress

import anyio

from sandboxd.sandbox.pipes import Reader, Writer
from sandboxd.sandbox.sandbox import Sandbox

END_OF_FILE = b"\x04"
_IUTF8 = 0o40000  # Python's termios lacks it
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()].|[=>c])")


class _Output(Reader):
    async def _read(self, max_bytes: int) -> bytes:
        try:
            return await super()._read(max_bytes)
        except OSError as error:
            if error.errno != errno.EIO:  # which says that no process has it open
                raise
            return b""


class _Input(Writer):
    async def send(self, item: bytes) -> None:
        try:
            await super().send(item)
        except OSError:
            raise anyio.BrokenResourceError from None


class Terminal:
    """`stack` closes the daemon's end. `slave` is the caller's to close. Raises OSError."""

    def __init__(self, sandbox: Sandbox, stack: ExitStack, rows: int, columns: int) -> None:
        self._master, self.slave = sandbox.open_terminal()
        self.output = _Output(self._master)
        self.output.redactor = sandbox.gateway.redactor()
        stack.callback(self.output.close)
        self.input = _Input(os.dup(self._master))
        stack.callback(self.input.close)
        self.resize(rows, columns)
        modes = termios.tcgetattr(self._master)
        modes[0] |= _IUTF8
        termios.tcsetattr(self._master, termios.TCSANOW, modes)

    def resize(self, rows: int, columns: int) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(self._master, (min(rows, 0xFFFF), min(columns, 0xFFFF)))

    def stop_echoing(self) -> None:
        """For a reader that is no screen. Line ends stay as they are written, too."""
        modes = termios.tcgetattr(self._master)
        modes[1] &= ~termios.OPOST
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(self._master, termios.TCSANOW, modes)

    @property
    def reads_lines(self) -> bool:
        """If so, it drops what a line has past 4,095 bytes."""
        return bool(termios.tcgetattr(self._master)[3] & termios.ICANON)


def plain(output: bytes) -> bytes:
    """Without colours and cursor movements."""
    return _ESCAPES.sub(b"", output).replace(b"\r\n", b"\n")
