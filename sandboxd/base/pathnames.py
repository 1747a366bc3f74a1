"""Handles absolute paths as text, without looking at the file system."""

from collections.abc import Iterator

_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "$": "{$}", "*": "{*}"})


def is_within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or lies beneath it. Both are absolute and normalised."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """The parent directories, innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def literal(path: str) -> str:
    """Escapes a real path, so that a profile takes it literally."""
    return path.translate(_ESCAPES)
