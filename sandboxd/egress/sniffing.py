"""Tells from a client's first bytes whether it speaks TLS, HTTP or something else."""

import re
from dataclasses import dataclass
from typing import Literal

MAX_SNIFFED_BYTES = 32 * 1024
_MAX_RECORDS = 128
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0

# Looser than the standards: what a lenient server might take for TLS or HTTP must be checked too.
_TLS = re.compile(rb"[\x14-\x17]\x03")
_METHOD = rb"[\w!#$%&'*+.^`|~-]{1,30000}+"  # longer than common servers let a request line be
_HTTP = re.compile(rb"\s*+%b[ \t][^\n]*[^\S\n]HTTP/" % _METHOD, re.IGNORECASE)
_UNDECIDED = re.compile(rb"[\x14-\x17]|\s*+(?:%b(?:[ \t][^\n]*+)?)?" % _METHOD)
_HTTP2 = b"PRI * HTTP/2.0\r\n"


@dataclass(frozen=True)
class Sniffed:
    protocol: Literal["tls", "http", "http2", "other"]
    server_name: str | None = None


def sniff_protocol(data: bytes) -> Sniffed | None:
    """Detects the protocol. None if more bytes are needed. Raises ValueError if it is malformed."""
    sniffed = _classify(data[:MAX_SNIFFED_BYTES])
    if sniffed is None and len(data) >= MAX_SNIFFED_BYTES:
        raise ValueError(f"its first message is longer than {MAX_SNIFFED_BYTES} bytes")
    return sniffed


def _classify(data: bytes) -> Sniffed | None:
    if _TLS.match(data):
        hello = _client_hello(data)
        return None if hello is None else Sniffed("tls", _server_name(hello))
    if _HTTP2.startswith(data[: len(_HTTP2)]):
        return Sniffed("http2") if len(data) >= len(_HTTP2) else None
    if _HTTP.match(data):
        return Sniffed("http")
    return None if _UNDECIDED.fullmatch(data) else Sniffed("other")


def _client_hello(data: bytes) -> bytes | None:
    """The body of the first handshake message, which may be spread over many records."""
    message, start = b"", 0
    for _ in range(_MAX_RECORDS):
        end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
        if end > len(data):
            return None
        message += data[start + 5 : end]
        if data[start] != _HANDSHAKE or message[:1] != bytes([_CLIENT_HELLO]):
            break
        size = 4 + int.from_bytes(message[1:4])
        if len(message) >= size:
            return message[4:size]
        start = end
    raise ValueError("it starts like TLS, but not with a ClientHello")


def _server_name(hello: bytes) -> str | None:
    rest = hello[34:]  # past the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, the compression methods
        _, rest = _vector(rest, width)
    extensions = _only_vector(rest, 2) if rest else b""
    name = None
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _vector(extensions[2:], 2)
        if kind == _SERVER_NAME:
            if name is not None:
                raise ValueError("its TLS ClientHello names two servers")
            name = _only_vector(_only_vector(body, 2)[1:], 2).decode("latin-1")
    return name


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field that starts with its length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("its TLS ClientHello is malformed")
    return data[width:end], data[end:]


def _only_vector(data: bytes, width: int) -> bytes:
    field, rest = _vector(data, width)
    if rest:
        raise ValueError("its TLS ClientHello is malformed")
    return field
