"""HTTP/2 header blocks (RFC 7541), without Huffman codes: grpcio sends text as it is."""

from sandboxd.client.light.protobuf import read_varint

_STATIC_ENTRIES = 61


def encode(headers: dict[str, str]) -> bytes:
    """Each name and value must be under 127 bytes."""
    return b"".join(
        b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
        for name, value in headers.items()
    )


def decode(data: bytes) -> dict[str, str]:
    """All of a connection's blocks, joined. The static table has none of gRPC's own names."""
    headers: dict[str, str] = {}
    table: list[tuple[str, str]] = []  # the newest is last
    at = 0
    while at < len(data):
        first = data[at]
        bits = 7 if first & 0x80 else 6 if first & 0x40 else 5 if first & 0x20 else 4
        index, at = _integer(data, at, bits)
        if bits == 5:  # the table's size
            continue
        name, value = table[_STATIC_ENTRIES - index] if index > _STATIC_ENTRIES else ("", "")
        if bits != 7:
            if not index:
                name, at = _text(data, at)
            value, at = _text(data, at)
        if bits == 6:
            table.append((name, value))
        headers[name] = value
    return headers


def _integer(data: bytes, at: int, bits: int) -> tuple[int, int]:
    most = (1 << bits) - 1
    more, end = read_varint(data, at + 1) if data[at] & most == most else (0, at + 1)
    return (data[at] & most) + more, end


def _text(data: bytes, at: int) -> tuple[str, int]:
    size, start = _integer(data, at, 7)
    is_huffman = data[at] & 0x80
    return "" if is_huffman else data[start : start + size].decode("latin-1"), start + size
