"""Sends a function's input files to a remote daemon, which cannot mount them."""

import os
from collections.abc import Iterable
from pathlib import Path

from sandboxd.base.errors import RequestError, os_error_as
from sandboxd.base.text import shorten
from sandboxd.client import fields, requests
from sandboxd.rpc.convert import MAX_MESSAGE_BYTES
from sandboxd.rpc.v1.sandboxd_pb2 import File


class _InSandbox(type(Path())):  # type: ignore[misc]
    def __str__(self) -> str:
        return str(super().__str__()).replace(os.sep, "/")


class Uploads:
    """For one call. A model chooses the paths, so each must lie in one of the `inputs`."""

    def __init__(self, inputs: Iterable[str], secrets: Iterable[str]) -> None:
        self._inputs = [os.fspath(one) for one in fields.listed("inputs", inputs)]
        self._roots = list(map(_root, self._inputs))
        self._secrets = list(map(_real, secrets))
        self.files: list[File] = []

    def add(self, given: Path) -> Path:
        """Returns where the function will find it."""
        path, shown = _real(str(given)), shorten(str(given), 200)
        within = [path.relative_to(root).parts for root in self._roots if path.is_relative_to(root)]
        if not within:
            raise RequestError(
                f"{shown} is not within `inputs` ({', '.join(self._inputs) or 'none is set'}). "
                "With a remote daemon they are this machine's directories, named in the code: "
                '@sandboxed(profile={"extends": "NAME", "inputs": ["DIRECTORY"]})'
            )
        if all(any(part.startswith(".") for part in parts) for parts in within):
            raise RequestError(f"{shown} is hidden, and is no input unless `inputs` names it")
        if not path.is_file():
            raise RequestError(f"the input file {shown} does not exist, or is not a plain file")
        if any(one.exists() and path.samefile(one) for one in self._secrets):
            raise RequestError(f"{shown} holds the credentials for the daemon, and is no input")
        with os_error_as(RequestError, f"cannot read {shown}"), path.open("rb") as file:
            content = file.read(MAX_MESSAGE_BYTES + 1)
        place = f"inputs/{len(self.files)}/{path.name}"
        self.files.append(File(path=place, content=content))
        requests.check_size(sum(one.ByteSize() for one in self.files))
        inside: Path = _InSandbox("/scratch", place)
        return inside


def _root(text: str) -> Path:
    """By the rules of the config. A host may have started this process in any directory."""
    if "{project}" in text:
        project = _real(os.environ.get("CLAUDE_PROJECT_DIR") or os.curdir)
        if _real("~").is_relative_to(project):
            raise RequestError(
                f"inputs: {{project}} cannot be {project}, which would cover the whole home "
                "directory; start the program in the project's directory, or name that in `inputs`"
            )
        text = text.replace("{project}", str(project))
    if not os.path.isabs(os.path.expanduser(text)):
        raise RequestError(
            f"inputs: {text!r} is not an absolute path; start it with /, ~/ or {{project}}/"
        )
    return _real(text)


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
