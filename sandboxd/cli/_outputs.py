"""`run --output`: writes the files that come back from /scratch/out. The command named them."""

import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from sandboxd.base.errors import HostError, RequestError, os_error_as
from sandboxd.cli._without_typer import warn
from sandboxd.policy import auto_run, git_config
from sandboxd.rpc.v1.sandboxd_pb2 import File

_HELD = ".held"
_MAX_TOLD = 10
# Windows takes these for a device, a stream, or another file's name.
_NOT_ON_WINDOWS = re.compile(
    r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?|.*[. ]|.*:.*", re.IGNORECASE
)


def prepare_output(directory: str) -> None:
    """The command must not replace a file, or plant one among the user's."""
    if not directory:
        raise RequestError("--output: the name is empty; name a new directory")
    with os_error_as(RequestError, f"--output: cannot use {directory}"):
        os.makedirs(directory, exist_ok=True)
        if os.listdir(directory):
            raise RequestError(f"--output: {directory} is not empty; name a new directory")


def write_outputs(directory: str, serialized: Iterable[bytes]) -> None:
    files = list(map(File.FromString, serialized))
    names, renamed = {file.path.lower() for file in files}, dict[str, None]()
    top = Path(os.path.realpath(directory)).as_posix()
    for file in files:
        if not all(map(_is_plain, file.path.split("/"))):
            raise HostError(f"--output: {file.path!r} is not a plain relative path on this system")
        path = f"{top}/{file.path}" + _HELD * _steers_git(top, file, names)
        while found := auto_run.auto_run_prefix(path, top):
            path = found + _HELD + path.removeprefix(found)
        if path != f"{top}/{file.path}":
            inside = path.removeprefix(f"{top}/")
            renamed[repr("".join(inside.partition(_HELD)[:2]))] = None
        with os_error_as(HostError, f"--output: cannot write {file.path!r}"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as new:
                new.write(file.content)
    if renamed:
        more = f" and {len(renamed) - _MAX_TOLD} more" * (len(renamed) > _MAX_TOLD)
        warn(
            f"--output: wrote {', '.join(list(renamed)[:_MAX_TOLD])}{more}, which other programs "
            f"would run under their own names; read them, and then take off `{_HELD}`"
        )


def _is_plain(name: str) -> bool:
    if sys.platform == "win32" and _NOT_ON_WINDOWS.fullmatch(name):
        return False
    return name not in ("", ".", "..") and "\0" not in name and PurePath(name).name == name


def _steers_git(top: str, file: File, names: Collection[str]) -> bool:
    """A HEAD makes a git directory, whatever its name."""
    parent, slash, name = file.path.lower().rpartition("/")
    if f"{parent}{slash}head" in names or f"{top}/{parent}".rstrip("/").lower().endswith(".git"):
        if name not in auto_run.GIT_CONFIGS:
            return name == "commondir"
        try:
            settings = git_config.parse(file.content.decode(errors="replace"))
        except ValueError:
            return True
        return not all(one.is_harmless for one in settings)
    is_hook = f"/{parent}".endswith("/hooks") and f"{parent.removesuffix('hooks')}head" in names
    return is_hook and not name.endswith(".sample")
