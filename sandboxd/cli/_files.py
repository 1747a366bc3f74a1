"""`run --input` and `--output`: copies files to /scratch, and back from /scratch/out."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from sandboxd.base.errors import HostError, RequestError, os_error_as
from sandboxd.client.fields import Fields
from sandboxd.rpc.v1.sandboxd_pb2 import File

_MAX_BYTES = 62 << 20  # the rest of a request's 64 MiB is for the command


def read_inputs(names: Iterable[str]) -> list[Fields]:
    """A path beneath the working directory keeps its place. Any other goes by its last name."""
    files: dict[str, tuple[Path, bytes]] = {}
    left = _MAX_BYTES
    for name in names:
        top = Path(os.path.abspath(os.path.expanduser(name)))
        base = Path.cwd() if top.is_relative_to(Path.cwd()) else top.parent
        with os_error_as(RequestError, f"--input: cannot read {name}"):
            for path in _files_in(top):
                if (place := path.relative_to(base).as_posix()) in files:
                    if files[place][0] == path:
                        continue
                    raise RequestError(f"--input: two files would be {place} inside; rename one")
                with path.open("rb") as file:
                    files[place] = path, (content := file.read(left + 1))
                if (left := left - len(content) - len(place) - 16) < 0:
                    raise RequestError(
                        "--input: the files are over 62 MiB; send more on standard input"
                    )
    return [{"path": place, "content": content} for place, (_, content) in files.items()]


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for one in sorted(path.iterdir()):
        if one.is_symlink() or not (one.is_file() or one.is_dir()):
            raise RequestError(
                f"--input: {one} is a link or a special file; name the files to send one by one"
            )
        yield from _files_in(one)


def prepare_output(directory: str) -> None:
    """The command chooses the names, and must not replace a file or plant one among the user's."""
    with os_error_as(RequestError, f"--output: cannot use {directory}"):
        os.makedirs(directory, exist_ok=True)
        if os.listdir(directory):
            raise RequestError(f"--output: {directory} is not empty; name a new directory")


def write_output(directory: str, serialized: bytes) -> None:
    file = File.FromString(serialized)
    parts = file.path.split("/")
    if {"", ".", ".."} & set(parts) or any(PurePath(part).name != part for part in parts):
        raise HostError(f"--output: {file.path!r} is not a plain relative path on this system")
    with os_error_as(HostError, f"--output: cannot write {file.path!r}"):
        (path := Path(directory, *parts)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as new:
            new.write(file.content)
