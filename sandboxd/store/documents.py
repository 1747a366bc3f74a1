"""Reads the files that people write by hand."""

from pathlib import Path

from sandboxd.errors import ConfigError
from sandboxd.policy.document import Document

MAX_CHARACTERS = 4 * 1024**2


def read_text(path: Path, limit: int = MAX_CHARACTERS) -> str:
    """With its line ends as they are. Raises ConfigError."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8; save it again with that encoding") from None
    if len(text) > limit:
        raise ConfigError(f"{path}: is larger than the limit of {limit // 1024**2} MiB")
    return text


def read_document(path: Path) -> Document:
    return Document(read_text(path), str(path))
