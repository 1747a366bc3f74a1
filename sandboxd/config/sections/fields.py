"""The base model and the validators that all config sections share."""

import re
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from sandboxd.parsing.suggestions import suggest

Key = tuple[str | int, ...]


class Settings(BaseModel):
    """A table of the config. The descriptions of its fields are the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class SettingError(ValueError):
    """An error at a key. A table's validator raises it to point at one key beneath it."""

    def __init__(self, key: Key, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


def _not_one_string(words: object) -> object:
    if isinstance(words, str):
        raise ValueError('no shell splits it, so write a list of words, as in ["program", "-a"]')
    return words


def matching(pattern: str, message: str) -> AfterValidator:
    """Requires a full match of a regular expression. `{!r}` in the message is the value."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message.format(text))
        return text

    return AfterValidator(check)


def one_of(noun: str, choices: Collection[str]) -> AfterValidator:
    """Requires one of the choices, and suggests the nearest for anything else."""

    def check(text: str) -> str:
        if text not in choices:
            raise ValueError(f"unknown {noun} {text!r}{suggest(text, choices)}")
        return text

    return AfterValidator(check)


def name_of(noun: str) -> AfterValidator:
    message = f"a {noun}'s name is up to 64 of A-Z, a-z, 0-9, '_', '.' and '-'"
    return matching(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", message)


Text = Annotated[str, matching(r"[^\0]*", "must not contain a NUL character")]
# For `Annotated[int, Field(ge=1), WHOLE]`: pydantic alone would read `true` as 1.
WHOLE = BeforeValidator(_not_boolean)
WORDS = BeforeValidator(_not_one_string)
