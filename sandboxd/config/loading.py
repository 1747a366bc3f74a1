"""Reads the config from disk, with what the administrator supplies."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from sandboxd.base.errors import ConfigError
from sandboxd.base.paths import Dirs
from sandboxd.config.config import Config, parse
from sandboxd.config.files import read_text
from sandboxd.config.system_config import SYSTEM_CONFIG


def load(path: Path, text: str | None = None) -> Config:
    """Loads the config, or `text` as if the file held it. Raises ConfigError."""
    return parse(read(path) if text is None else text, str(path), SYSTEM_CONFIG.documents())


def remember(dirs: Dirs, text: str) -> None:
    """Notes whether there is a config, so that its loss is noticed, also by a later daemon."""
    with suppress(OSError):  # on a full disk, calls are refused anyway
        if text.strip():
            dirs.config_marker.write_bytes(bytes(dirs.config))
        else:
            dirs.config_marker.unlink()


def read(path: Path) -> str:
    """Returns the config's text. A missing file is empty, unless a daemon has used it before."""
    try:
        path.stat()
    except FileNotFoundError:
        # A broken link means that a config was intended, and it may have been a stricter one.
        if path.is_symlink():
            raise ConfigError(f"{path}: is a link to a file that does not exist") from None
        _check_never_configured(path)
        return ""
    except OSError:
        pass  # reading it names the cause
    return read_text(path)


def _check_never_configured(path: Path) -> None:
    for dirs in (Dirs.under(path.parent), Dirs.standard()):
        if dirs.config == path and os.path.exists(dirs.config_marker):
            last = os.fsdecode(dirs.config_marker.read_bytes()) or str(path)
            directory, file = shlex.quote(str(path.parent)), shlex.quote(str(path))
            raise ConfigError(
                f"{path}: is missing, but a config was in use"
                f"{'' if last == str(path) else f' at {last}'}. Put it back, or run "
                f"`mkdir -p {directory} && touch {file}` to use the built-in config"
            )
