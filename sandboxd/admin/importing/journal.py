"""A backup and a record of each import, in the state directory, where no sandbox can read them."""

import hashlib
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs
from sandboxd.config.files import read_text, write_text


class Record(BaseModel):
    format: Literal[1] = 1
    path: str
    written: str  # the digest of what the import left there
    entries: list[tuple[list[str], str]]  # where each lies in the file, and its server's name
    client: str | None
    tables: list[dict[str, dict[str, Any]]]  # added to the config: a server's, or the clients'
    secrets: dict[str, str]  # the files that were made, and their digests
    hidden: dict[str, list[str]] = {}  # for each new server, the clients whose `deny` got it

    @property
    def servers(self) -> set[str]:
        return {server for _, server in self.entries}


class Journal:
    """The records of all imports, each identified by the path of its backup."""

    def __init__(self, dirs: Dirs) -> None:
        self._dirs = dirs
        self._directory = dirs.state / "imports"

    def add(self, record: Record, original: str, undo: ExitStack) -> Path:
        self._dirs.create()
        backup = self._directory / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}" / "backup"
        write_text(backup, original)
        undo.callback(shutil.rmtree, backup.parent)
        self.update(backup, record)
        return backup

    def update(self, backup: Path, record: Record) -> None:
        write_text(backup.with_name("record.json"), record.model_dump_json(indent=1))

    def remove(self, backup: Path, *, keep_backup: bool) -> None:
        backup.with_name("record.json").unlink()
        if not keep_backup:
            shutil.rmtree(backup.parent)

    def records(self) -> dict[Path, Record]:
        """All records, oldest first."""
        records = {}
        for path in sorted(self._directory.glob("*/record.json")):
            try:
                records[path.with_name("backup")] = Record.model_validate_json(read_text(path))
            except ValidationError:
                raise HostError(f"{path} is damaged, or was written by a newer sandboxd") from None
        return records


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
