"""Reads the config from disk."""

from pathlib import Path

from sandboxd.errors import ConfigError
from sandboxd.policy.config import Config, parse

MAX_CHARACTERS = 4 * 1024**2


def load(path: Path) -> Config:
    """A missing file is the empty config. Raises ConfigError."""
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        # A broken link means that a config was intended, and it may have been a stricter one.
        if path.is_symlink():
            raise ConfigError(f"{path}: is a link to a file that does not exist") from None
        text = ""
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8; save it again with that encoding") from None
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{path}: is larger than the limit of 4 MiB")
    return parse(text, str(path))
