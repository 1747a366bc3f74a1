"""What the models of all config sections share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

Key = tuple[str | int, ...]


class Settings(BaseModel):
    """A table of the config. The descriptions of its fields are the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class SettingError(ValueError):
    """Lets a validator of a whole table blame one key beneath it."""

    def __init__(self, key: Key, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    return text


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


def _not_one_string(words: object) -> object:
    if isinstance(words, str):
        raise ValueError('no shell splits it, so write a list of words, as in ["program", "-a"]')
    return words


def name_of(noun: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
            raise ValueError(f"a {noun}'s name is up to 64 of A-Z, a-z, 0-9, '_', '.' and '-'")
        return name

    return AfterValidator(check)


Text = Annotated[str, AfterValidator(_without_nul)]
# For `Annotated[int, Field(ge=1), WHOLE]`: pydantic alone would read `true` as 1.
WHOLE = BeforeValidator(_not_boolean)
WORDS = BeforeValidator(_not_one_string)
