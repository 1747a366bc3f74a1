"""Reads and writes the files that people edit by hand."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from sandboxd.base.errors import ConfigError, HostError
from sandboxd.config.document import Document

MAX_CHARACTERS = 4 * 1024**2


def read_text(path: Path, limit: int = MAX_CHARACTERS) -> str:
    """Reads UTF-8 text, keeping its line ends. Raises ConfigError."""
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


def write_text(path: Path, text: str, mode: int | None = None) -> None:
    """Replaces a file atomically, through a symlink. It keeps its owner, and by default mode."""
    real = Path(os.path.realpath(path))
    temporary = real.with_name(f".{real.name}.{os.getpid()}")
    try:
        real.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            if real.exists():
                old = real.stat()
                os.fchown(file.fileno(), old.st_uid, -1)
                os.fchmod(file.fileno(), mode or stat.S_IMODE(old.st_mode))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(real)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise HostError(f"cannot write {path}: {error.strerror}") from None
