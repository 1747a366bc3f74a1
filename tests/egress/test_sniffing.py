from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.egress.sniffing import MAX_SNIFFED_BYTES, Sniffed, sniff_protocol
from tests.egress.bed import client_hello

NAMES = st.lists(st.text("abcxyz", min_size=1, max_size=60), min_size=1, max_size=4).map(".".join)
EXTENSIONS = st.lists(st.tuples(st.integers(1, 65535), st.binary(max_size=300)), max_size=4)


def vector(width, data):
    return len(data).to_bytes(width) + data


def server_name(*names):
    return 0, vector(2, b"".join(b"\0" + vector(2, name.encode()) for name in names))


def hello(extensions, record_size=16384):
    listed = b"".join(kind.to_bytes(2) + vector(2, body) for kind, body in extensions)
    body = b"\3\3" + bytes(32) + vector(1, b"") + vector(2, b"\x13\1") + vector(1, b"\0")
    message = b"\1" + vector(3, body + vector(2, listed))
    pieces = (message[at : at + record_size] for at in range(0, len(message), record_size))
    return b"".join(b"\x16\3\1" + vector(2, piece) for piece in pieces)


@given(st.none() | NAMES)
def test_the_name_in_a_real_client_hello_is_read(name):
    assert sniff_protocol(client_hello(name)) == Sniffed("tls", name)


@given(NAMES, EXTENSIONS, EXTENSIONS, st.integers(24, 2000), st.data())
def test_the_name_is_read_from_any_records_and_only_once_all_have_come(
    name, before, after, record_size, data
):
    whole = hello([*before, server_name(name), *after], record_size)
    assert sniff_protocol(whole + data.draw(st.binary())) == Sniffed("tls", name)
    assert sniff_protocol(whole[: data.draw(st.integers(0, len(whole) - 1))]) is None


@given(st.lists(st.tuples(st.integers(2, 80), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_client_hello_is_never_taken_for_another_protocol(changes):
    damaged = bytearray(hello([server_name("api.example.test"), (21, bytes(40))]))
    for at, byte in changes:
        damaged[at] = byte
    with suppress(ValueError):
        opening = sniff_protocol(bytes(damaged))
        assert opening is None or opening.protocol == "tls"


@given(st.binary() | st.text("GET /HTP1.\r\n\t*").map(str.encode), st.binary())
def test_more_bytes_never_change_a_verdict(data, more):
    with suppress(ValueError):
        if opening := sniff_protocol(data):
            assert sniff_protocol(data + more) == opening


@pytest.mark.parametrize(
    "data",
    [
        hello([server_name("a.test"), server_name("b.test")]),
        hello([server_name("a.test", "b.test")]),
        hello([(21, bytes(MAX_SNIFFED_BYTES)), server_name("a.test")]),
        hello([(21, bytes(200))], record_size=1),
        b"\x15\3\1\0\2\1\0" + hello([server_name("a.test")]),
        b"GET /" + b"x" * MAX_SNIFFED_BYTES,
    ],
    ids=["twice", "two names", "too long", "too many records", "alert first", "long line"],
)
def test_an_opening_that_could_hide_a_name_is_refused(data):
    with pytest.raises(ValueError, match="it"):
        sniff_protocol(data)


@pytest.mark.parametrize(
    "data",
    [b"SSH-2.0-OpenSSH_9.2 Debian\r\n", b"*1\r\n$4\r\nPING\r\n", b"\0\0\0\x08", b"x" * 99_000],
    ids=["ssh", "redis", "postgres", "bulk"],
)
def test_other_protocols_are_told_at_once(data):
    assert sniff_protocol(data) == Sniffed("other")
