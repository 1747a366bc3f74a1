"""What a fuzz target is: a function of bytes, with the errors that its parser may raise."""

import atexit
import importlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_MODULES = ("network", "relays", "messages", "files", "words")
_TARGETS = {}


@dataclass
class Target:
    function: Callable
    seeds: list[bytes]
    errors: tuple[type[Exception], ...]

    def parse(self, data):
        """Returns the steps that check the result, or none if the input was refused."""
        steps = self.function(data)
        try:
            next(steps)
        except self.errors:
            return ()
        return steps

    def check(self, data):
        list(self.parse(data))


def target(*seeds, errors=()):
    """The function parses, yields, and then checks the result. Only the first part may raise."""

    def register(function):
        listed = [os.fsencode(seed) for seed in seeds]
        _TARGETS[function.__name__] = Target(function, listed, errors)
        return function

    return register


def targets(modules=_MODULES):
    for name in modules:
        importlib.import_module(f"tests.fuzz.{name}")
    return _TARGETS


def chunks(data):
    """The data in pieces, whose sizes depend on it."""
    start, sizes = 0, itertools.cycle([1 + byte % 13 for byte in data[-4:]])
    while start < len(data):
        yield data[start : (start := start + next(sizes) + len(data) // 64)]


def saved(name, data):
    """A file with that content."""
    (path := _directory() / name).unlink(missing_ok=True)  # ext4 would flush one that is truncated
    path.write_bytes(data)
    return path


@cache
def _directory():
    directory = tempfile.mkdtemp(prefix="fuzz-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
