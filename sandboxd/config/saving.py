"""Writes an answer of "always" into the user's config, keeping its comments and layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.base.errors import ConfigError
from sandboxd.config import loading
from sandboxd.config.config import Config
from sandboxd.config.files import write_text
from sandboxd.config.toml_writer import toml_key


@dataclass(frozen=True)
class Edit:
    key: tuple[str, ...]
    value: str
    in_list: bool = True  # the value is added to a list, and otherwise set

    def __str__(self) -> str:
        return toml_key(*self.key)


def profile_edit(config: Config, profile: str, key: str, value: str) -> Edit | None:
    """None if a table in the user's config would not add to this profile."""
    if profile not in config.profile_names:
        return None
    top = config.layers(profile)[-1]
    is_adjustable = profile in ("default", "project") and top.document not in config.supplied
    if top.document is config.document or is_adjustable:
        return Edit(("profiles", profile, key), value)
    return None


def secret_edit(
    config: Config, owners: Sequence[tuple[str, str]], name: str, host: str
) -> Edit | None:
    """Adds a host to a secret, in the first of the tables `owners` that defines it."""
    for section, owner in owners:
        if name in config.document.data.get(section, {}).get(owner, {}).get("secrets", {}):
            return Edit((section, owner, "secrets", name, "hosts"), host)
    return None


def save(path: Path, edits: Sequence[Edit]) -> None:
    """Raises SandboxdError, with the file unchanged, unless the result is a valid config."""
    loading.load(path, text := loading.read(path))
    loading.load(path, text := edited(path, text, edits))
    write_text(path, text)


def edited(path: Path, text: str, edits: Sequence[Edit]) -> str:
    import tomlkit  # slow to import, and rarely needed

    mark = "\ufeff" * text.startswith("\ufeff")
    try:
        for edit in edits:
            document = tomlkit.parse(text.removeprefix(mark).replace("\r\n", "\n"))
            apply(document, edit)
            line_end = "\r\n" if "\r\n" in text else "\n"
            text = mark + document.as_string().replace("\n", line_end)
    except tomlkit.exceptions.TOMLKitError as error:
        raise ConfigError(f"{path}: cannot be edited: {error}") from None
    return text


def apply(table: Any, edit: Edit) -> None:
    *tables, last = edit.key
    for depth, name in enumerate(tables):
        if name not in table:
            value: Any = [edit.value] if edit.in_list else edit.value
            for inner in reversed(edit.key[depth + 1 :]):
                value = {inner: value}
            table[name] = value
            return
        table = table[name]
    if not edit.in_list:
        table[last] = edit.value
    elif last not in table:
        table[last] = [edit.value]
    elif edit.value not in table[last]:
        table[last].append(edit.value)
