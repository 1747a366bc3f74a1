"""Lists a git index, and sets and clears its assume-unchanged flags (see gitformat-index(5))."""

import hashlib
import re
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

MAX_BYTES = 256 << 20
_ASSUME_UNCHANGED, _EXTENDED = 0x80, 0x40  # in the first byte of an entry's flags
_STAT_BYTES = 40
_VARINT = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f]")


class Entry(NamedTuple):
    name: bytes
    blob: bytes  # the hash of its content
    flags: int  # where they are in the index


def assume_unchanged(index: bytes, names: Collection[bytes], on: bool) -> tuple[bytes, set[bytes]]:
    """The new index, and the names whose flag this changed. Raises ValueError."""
    size = _hash_size(index)
    body, changed = bytearray(index[:-size]), set()
    for name, _, flags in entries(index):
        if name in names and bool(body[flags] & _ASSUME_UNCHANGED) != on:
            body[flags] ^= _ASSUME_UNCHANGED
            changed.add(name)
            if on:  # with no size on record, git compares the content once the flag is off
                body[flags - size - 4 : flags - size] = bytes(4)
    return bytes(body) + (hashlib.sha256 if size == 32 else hashlib.sha1)(body).digest(), changed


def _hash_size(index: bytes) -> int:
    return 32 if index[-32:] in (hashlib.sha256(index[:-32]).digest(), bytes(32)) else 20


def entries(index: bytes) -> Iterator[Entry]:
    """Raises ValueError."""
    size = _hash_size(index)
    if len(index) < 12 + size or not index.startswith(b"DIRC"):
        raise ValueError("not a git index")
    version, count = struct.unpack_from(">II", index, 4)
    start, name = 12, b""
    for _ in range(count):
        flags = start + _STAT_BYTES + size
        if flags + 2 >= len(index) - size:
            raise ValueError("a truncated index")
        position = flags + (4 if index[flags] & _EXTENDED else 2)
        if version < 4:
            name = index[position : (end := index.index(0, position, -size))]
            start += (end - start + 8) // 8 * 8
        elif varint := _VARINT.match(index, position):  # how much of the last name to drop
            drop = -1
            for byte in varint[0]:
                drop = (drop + 1) << 7 | byte & 0x7F
            start = index.index(0, varint.end(), -size) + 1
            name = name[: len(name) - drop][:4096] + index[varint.end() : start - 1]
        else:
            raise ValueError("a damaged index")
        yield Entry(name, index[flags - size : flags], flags)
