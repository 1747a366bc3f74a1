"""Makes the changes of `setup`, keeps a record of them in the state directory, and undoes them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from sandboxd.admin.importing import importer
from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.admin.importing.journal import Journal, digest
from sandboxd.admin.setup.edits import Edit, File
from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.paths import Dirs
from sandboxd.config import loading
from sandboxd.config.files import read_text, write_text


class Change(BaseModel):
    edit: Edit
    before: Any  # what the key held
    written: str  # the digest of the file afterwards


class Record(BaseModel):
    format: Literal[1] = 1
    # Oldest first: an edit, or the backup by which the journal of imports knows one.
    steps: list[Change | Path] = []


class Setup:
    def __init__(self, dirs: Dirs, home: Path) -> None:
        self._dirs, self._home = dirs, home
        self._path = dirs.state / "setup/record.json"
        try:
            text = read_text(self._path) if self._path.exists() else "{}"
            self._steps = Record.model_validate_json(text).steps
        except ValidationError:
            raise HostError(
                f"{self._path} is damaged, or was written by a newer sandboxd"
            ) from None

    def note_import(self, backup: Path) -> None:
        self._save([*self._steps, backup])

    def apply(self, edits: Sequence[Edit]) -> None:
        """Each is on record before it is made, so whatever fails, `undo` finds what was done."""
        for edit in edits:
            file = File(edit.path)
            original, before = file.text, file.apply(edit)
            if edit.path == self._dirs.config:
                loading.load(edit.path, file.text)
            self._dirs.create()
            self._backup(len(self._steps)).unlink(missing_ok=True)
            if edit.path.exists():
                write_text(self._backup(len(self._steps)), original)
            self._save([*self._steps, Change(edit=edit, before=before, written=digest(file.text))])
            write_text(edit.path, file.text)

    def undo(self, say: Callable[[str], None]) -> None:
        """Newest first. What was changed since stays."""
        if not self._steps:
            raise RequestError("`sandboxd setup` has nothing on record to undo")
        is_in_use = False  # an entry stays, which needs its profile
        while self._steps:
            *earlier, step = self._steps
            if isinstance(step, Path):
                self._undo_import(step, say)
            elif is_in_use and step.edit.path == self._dirs.config:
                say(f"{_name(step.edit)} stays, for the entry that was changed")
            elif not self._revert(step, self._backup(len(earlier)), say):
                is_in_use |= step.edit.path != self._dirs.config and isinstance(
                    step.edit.value, dict
                )
            self._save(earlier)
            self._backup(len(earlier)).unlink(missing_ok=True)

    def _revert(self, change: Change, backup: Path, say: Callable[[str], None]) -> bool:
        edit, file = change.edit, File(change.edit.path)
        if not file.has(edit):
            if edit.is_item or file.get(edit.key) in (None, change.before):
                return True
            say(f"{_name(edit)} stays, as it was changed since")
            return False
        if digest(file.text) != change.written:
            file.revert(edit, change.before)
            write_text(edit.path, file.text)
        elif backup.exists() or edit.path == self._dirs.config:  # the daemon would miss that one
            write_text(edit.path, File(backup).text)
        else:
            edit.path.unlink()
        say(f"{_name(edit)} is as it was")
        return True

    def _undo_import(self, backup: Path, say: Callable[[str], None]) -> None:
        if record := Journal(self._dirs).records().get(backup):
            editor = ConfigEditor(self._dirs, str(self._home))
            importer.undo_import(Path(record.path), editor, say, only=backup)

    def _backup(self, step: int) -> Path:
        return self._path.with_name(f"backup-{step}")

    def _save(self, steps: list[Change | Path]) -> None:
        write_text(self._path, Record(steps=steps).model_dump_json(indent=1))
        self._steps = steps


def _name(edit: Edit) -> str:
    return f"{'.'.join(edit.key)} in {edit.path}"
