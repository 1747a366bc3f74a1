"""The terminal that `sandboxd run` was started from. Only bytes and its size go to the sandbox."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from sandboxd.client.fields import Fields

try:
    import termios
    import tty
except ImportError:  # on Windows a command gets pipes
    _CAN_PASS_KEYS = False
else:
    _CAN_PASS_KEYS = True

_VARIABLES = ("TERM", "COLORTERM")
_CTRL_C = b"\x03"


class CallersTerminal:
    """Leaving its `with` block puts back its settings."""

    def __init__(self) -> None:
        self._settings = termios.tcgetattr(0)
        self._is_raw = False
        self.was_interrupted = False  # the last key was Ctrl-C

    @classmethod
    def find(cls) -> Self | None:
        """None in a pipeline or in the background, where other programs have a use for the keys."""
        if not (_CAN_PASS_KEYS and os.isatty(0) and is_the_same_file(0, 1)):
            return None
        with suppress(OSError):  # it is not this process's controlling terminal
            if os.tcgetpgrp(0) != os.getpgrp():
                return None
        return cls()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_raw:
            self._is_raw = False
            with suppress(termios.error):  # it has hung up
                termios.tcsetattr(0, termios.TCSANOW, self._settings)

    def ask_for_one(self, command: Fields) -> None:
        command["terminal"] = self.size()
        for name in _VARIABLES:
            if (value := os.environ.get(name, "\0")).isprintable():
                command["env"].setdefault(name, value)

    def size(self) -> Fields:
        rows = columns = 0
        with suppress(termios.error):
            rows, columns = termios.tcgetwinsize(0)
        return {"rows": rows, "columns": columns}

    def pass_keys(self) -> None:
        """From now on the terminal inside does the echoing, the editing and Ctrl-C."""
        with suppress(termios.error):
            tty.setraw(0, termios.TCSANOW)
            self._is_raw = True

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        was_raw = self._is_raw
        self.__exit__()
        try:
            yield
        finally:
            if was_raw:
                self.pass_keys()

    def watching(self, keys: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in keys:
            self.was_interrupted = _CTRL_C in chunk
            yield chunk


def is_the_same_file(fd: int, other: int) -> bool:
    """On Windows a pipe or console has no inode number, so all would compare equal."""
    return os.fstat(fd).st_ino != 0 and os.path.sameopenfile(fd, other)
