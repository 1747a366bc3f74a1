"""Bearer tokens in files that the config names, such as mounted Kubernetes Secrets."""

import hashlib
import logging
import os

from cachetools import LRUCache

from sandboxd.gate.access import Clients

log = logging.getLogger(__name__)

MIN_LENGTH = 16
_MAX_BYTES = 1 << 20


class TokenFiles:
    """Each use looks at the files again, through their links, so a rotation needs no reload."""

    def __init__(self) -> None:
        self._known: LRUCache[str, tuple[object, frozenset[bytes]]] = LRUCache(4096)

    def clients_with(self, token: str, clients: Clients) -> list[str]:
        wanted = _hash(token.encode(errors="replace"))
        return [
            name
            for name, settings in clients.items()
            if settings.token_file and wanted in self._hashes(settings.token_file)
        ]

    def _hashes(self, path: str) -> frozenset[bytes]:
        path = os.path.expanduser(path)
        try:
            status = os.stat(path)
            stamp: object = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        except OSError as error:
            stamp = error.errno
        if path not in self._known or self._known[path][0] != stamp:
            self._known[path] = stamp, frozenset(map(_hash, _read(path)))
        return self._known[path][1]


def _read(path: str) -> list[bytes]:
    try:
        with open(os.open(path, os.O_NONBLOCK), "rb") as file:
            content = (file.read(_MAX_BYTES) or b"").removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        log.warning("no token in %s is accepted: %s", path, error.strerror)
        return []
    lines = [line for line in map(bytes.strip, content.splitlines()) if line[:1] not in b"#"]
    tokens = [line for line in lines if len(line) >= MIN_LENGTH]
    if len(tokens) < len(lines):
        log.warning("a token in %s is not accepted: it is under %d characters", path, MIN_LENGTH)
    return tokens


def _hash(token: bytes) -> bytes:
    """Comparing hashes tells nothing of a token by the time that it takes."""
    return hashlib.sha256(token).digest()
