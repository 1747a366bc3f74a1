"""Sets one key in a JSON or TOML file, keeping all else as it is, and takes that back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel

from sandboxd.admin.importing import jsonc
from sandboxd.admin.importing.host_config import MAX_CHARACTERS, parse_settings, table_at
from sandboxd.base.errors import ConfigError
from sandboxd.config.files import read_text


class Edit(BaseModel):
    path: Path
    key: tuple[str, ...]
    value: Any
    is_item: bool = False  # the key holds a list, which gets the value


class File:
    """A settings file in memory. One that does not exist is empty. Raises ConfigError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = read_text(path, MAX_CHARACTERS) if path.exists() else ""

    def get(self, key: Sequence[str]) -> Any:
        return table_at(self._parsed(self.text), tuple(key[:-1])).get(key[-1])

    def has(self, edit: Edit) -> bool:
        found = self.get(edit.key)
        if edit.is_item:
            return isinstance(found, list) and edit.value in found
        return bool(found == edit.value)

    def apply(self, edit: Edit) -> Any:
        """Returns what the key held before."""
        before = self.get(edit.key)
        if edit.is_item and not isinstance(before, list | None):
            raise ConfigError(f"{self.path}: {'.'.join(edit.key)} must be a list")
        self._put(edit.key, [*(before or ()), edit.value] if edit.is_item else edit.value)
        return before

    def revert(self, edit: Edit, before: Any) -> None:
        if edit.is_item:
            rest = [item for item in self.get(edit.key) if item != edit.value]
            before = rest if rest or before is not None else None
        self._put(edit.key, before)

    def _put(self, key: tuple[str, ...], value: Any) -> None:
        """None removes the key."""
        expected = table = self._parsed(self.text)
        for step in key[:-1]:
            if not isinstance(table := table.setdefault(step, {}), dict):
                raise ConfigError(f"{self.path}: {step} must be a table of settings")
        table[key[-1]] = value
        text = (_put_in_toml if self.path.suffix == ".toml" else jsonc.put)(self.text, key, value)
        if _filled(self._parsed(text)) != _filled(expected):
            raise ConfigError(f"{self.path}: is laid out in a way that cannot be rewritten safely")
        self.text = text

    def _parsed(self, text: str) -> dict[str, Any]:
        if not isinstance(data := parse_settings(text, self.path), dict):
            raise ConfigError(f"{self.path}: must hold an object")
        return data


def _filled(data: Any) -> Any:
    """Without empty tables, which TOML may not spell once their last key has gone."""
    if not isinstance(data, dict):
        return data
    return {key: one for key, value in data.items() if (one := _filled(value)) not in (None, {})}


def _put_in_toml(text: str, key: Sequence[str], value: Any) -> str:
    body = text.removeprefix("\ufeff")
    table: Any
    document = table = tomlkit.parse(body.replace("\r\n", "\n"))
    for step in key[:-1]:
        if step not in table:
            table[step] = {}
        table = table[step]
    if value is None:
        del table[key[-1]]
    else:
        table[key[-1]] = value
    line_end = "\r\n" if "\r\n" in body else "\n"
    return text[: len(text) - len(body)] + document.as_string().replace("\n", line_end)
