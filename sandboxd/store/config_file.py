"""Reads the config from disk, with what the administrator supplies."""

from pathlib import Path

from sandboxd.errors import ConfigError
from sandboxd.policy.config import Config, parse
from sandboxd.store.administration import ADMINISTRATION
from sandboxd.store.documents import read_text


def load(path: Path, text: str | None = None) -> Config:
    """Raises ConfigError. `text` is a draft, to be read as if the file held it."""
    return parse(read(path) if text is None else text, str(path), ADMINISTRATION.documents())


def read(path: Path) -> str:
    """A missing file is the empty config."""
    try:
        path.stat()
    except FileNotFoundError:
        # A broken link means that a config was intended, and it may have been a stricter one.
        if path.is_symlink():
            raise ConfigError(f"{path}: is a link to a file that does not exist") from None
        return ""
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    return read_text(path)
