"""Compares absolute paths as text, without looking at the file system."""

from collections.abc import Iterator


def is_within(path: str, directory: str) -> bool:
    """Also true of the directory itself. Both are absolute and normalised."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """Innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path
