"""`run --input`: reads the files that are copied to /scratch."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from sandboxd.base.errors import RequestError, os_error_as
from sandboxd.cli._without_typer import warn
from sandboxd.client.fields import Fields
from sandboxd.client.remote.target import Target
from sandboxd.policy import secret_files
from sandboxd.policy.sensitive_paths import credential_stores

_MAX_BYTES = 62 << 20  # the rest of a request's 64 MiB is for the command
_MAX_TOLD = 10


def read_inputs(names: Iterable[str], target: Target | None) -> list[Fields]:
    """As in a grant, a secret within a directory stays behind unless it is named too."""
    with os_error_as(RequestError, "--input: cannot use the current directory"):
        inputs = _Inputs(names, target)
    for name, path in inputs.named.items():
        with os_error_as(RequestError, f"--input: cannot read {name}"):
            inputs.add(path)
    if withheld := list(dict.fromkeys(inputs.withheld)):
        more = f" and {len(withheld) - _MAX_TOLD} more" * (len(withheld) > _MAX_TOLD)
        warn(
            f"--input: left out the secrets in {', '.join(withheld[:_MAX_TOLD])}{more}; to send "
            "one, name it with another --input"
        )
    return [{"path": place, "content": content} for place, (_, content) in inputs.files.items()]


class _Inputs:
    def __init__(self, names: Iterable[str], target: Target | None) -> None:
        self.named = {name: Path(os.path.expanduser(name)) for name in names}
        if "" in self.named:
            raise RequestError("--input: the name is empty; write . for the current directory")
        self._real_names = set(map(os.path.realpath, self.named.values()))
        stores = credential_stores(os.path.expanduser("~"))
        self._private = set(map(os.path.realpath, [*stores, *(target.secrets if target else ())]))
        self._room = _MAX_BYTES
        self.files: dict[str, tuple[str, bytes]] = {}  # by its place inside: its real path, too
        self.withheld: list[str] = []

    def add(self, given: Path) -> None:
        """A path beneath the working directory keeps its place. Any other goes by its last name."""
        top = Path(os.path.abspath(given))
        base = Path.cwd() if top.is_relative_to(Path.cwd()) else top.parent
        for path, real in self._files_in(given, os.path.realpath(given)):
            place = (top.relative_to(base) / path.relative_to(given)).as_posix()
            if place in self.files:
                if self.files[place][0] == real:
                    continue
                raise RequestError(f"--input: two files would be {place} inside; rename one")
            if place != place.encode(errors="replace").decode():
                raise RequestError(f"--input: the name {str(path)!a} is not UTF-8; rename the file")
            if (content := self._read(path, real)) is not None:
                self.files[place] = real, content
                self._room -= len(content) + len(place) + 16
            if self._room < 0:
                raise RequestError(
                    "--input: the files are over 62 MiB; send more on standard input"
                )

    def _files_in(self, path: Path, real: str) -> Iterator[tuple[Path, str]]:
        if not path.is_dir():
            yield path, real
            return
        for one in sorted(path.iterdir()):
            if (inner := os.path.join(real, one.name)) in self._private:
                self.withheld += [str(one)] * (inner not in self._real_names)
            elif one.is_symlink() or not (one.is_file() or one.is_dir()):
                raise RequestError(
                    f"--input: {one} is a link or a special file; name the files to send one by one"
                )
            else:
                yield from self._files_in(one, inner)

    def _read(self, path: Path, real: str) -> bytes | None:
        with path.open("rb") as file:
            content = file.read(self._room + 1)
        kind = secret_files.kind_of(path.name)
        is_gits = kind == "git" and any(one.endswith(".git") for one in Path(real).parts)
        is_cut = len(content) > self._room
        if not kind or (kind == "git" and not is_gits) or real in self._real_names or is_cut:
            return content
        from sandboxd.sandbox.secrets.contents import shown

        if (harmless := shown(kind, content)) != content:
            self.withheld.append(str(path))
        return harmless
