"""Runs one of the user's package managers outside any sandbox, only to ask for its settings."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.sandbox.mounts.runtimes import SYSTEM_PATH

SECONDS = 30


class NoInstallerError(RequestError):
    pass


class ProgramError(Exception):
    """Its text is the cause."""


@dataclass(frozen=True)
class UserPrograms:
    home: str
    search_path: str
    untrusted: Sequence[str]  # directories from which no program is run

    def is_trusted(self, path: str) -> bool:
        trees = [os.path.realpath(tree) for tree in self.untrusted]
        trees = [tree for tree in trees if not is_within(self.home, tree)]
        dirs = (os.path.realpath(path), os.path.realpath(os.path.dirname(path)))
        inside = any(is_within(place, tree) for place in dirs for tree in trees)
        return path.startswith("/") and not inside and "/node_modules/.bin" not in path

    def run(
        self, argv: Sequence[str], env: Mapping[str, str], question: str = "", *, check: bool = True
    ) -> str:
        """Its output, and without `check` its errors too. It runs in `/`, so no project counts."""
        own, name = os.path.split(argv[0])
        path = ":".join(filter(self.is_trusted, [own, *self.search_path.split(":"), *SYSTEM_PATH]))
        if not (program := shutil.which(name, path=path)) or not self.is_trusted(program):
            raise NoInstallerError(f"{name} was not found outside the project; install it")
        try:
            done = subprocess.run(
                [program, *argv[1:]],
                cwd="/",
                env={"HOME": self.home, **env, "PATH": path},
                input=question,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ProgramError(f"{name} did not answer in {SECONDS} s") from None
        except OSError as error:
            raise ProgramError(f"{program}: {error.strerror}") from None
        if not check:
            return done.stdout + done.stderr
        if done.returncode:  # only one line, since the next may quote a config file
            lines = done.stderr.strip().splitlines() or [""]
            line = next((one for one in lines if re.match("(?i)error", one)), lines[0])
            raise ProgramError(f"{name} failed: {line[:300]}")
        return done.stdout
