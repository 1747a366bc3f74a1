from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.egress.redact import EchoRedactor, Redactor
from sandboxd.egress.websocket import FrameRedactor

# Few letters, so that values turn up, repeat and overlap.
VALUES = st.sets(st.text("ab", min_size=1, max_size=6).map(str.encode), min_size=1, max_size=3)
TEXTS = st.text("aabbc\n", max_size=60).map(str.encode)
CUTS = st.lists(st.integers(0, 80))


def pieces(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


def masked(text, values):
    hidden = {
        start + offset
        for value in values
        for start in range(len(text))
        if text.startswith(value, start)
        for offset in range(len(value))
    }
    return bytes(ord("*") if at in hidden else byte for at, byte in enumerate(text))


@pytest.mark.parametrize("kind", [Redactor, EchoRedactor])
@given(VALUES, TEXTS, CUTS)
def test_a_secret_is_masked_however_it_is_split_and_nothing_else_changes(kind, values, text, cuts):
    redactor = kind(values)
    output = b"".join(map(redactor.feed, pieces(text, cuts))) + redactor.flush()
    assert output == masked(text, values) == redactor.whole(text)


@given(TEXTS, CUTS)
def test_how_much_of_an_echo_is_held_back_says_nothing_about_the_secret(text, cuts):
    one, other = EchoRedactor([b"aabab"]), EchoRedactor([b"zzzzz"])
    for piece in pieces(text, cuts):
        assert len(one.feed(piece)) == len(other.feed(piece))


def test_a_prompt_is_not_held_back_from_output():
    assert Redactor([b"sesame"]).feed(b"Name: ") == b"Name: "


@given(VALUES, TEXTS, CUTS, CUTS)
def test_a_secret_is_masked_across_websocket_frames(values, text, frame_cuts, cuts):
    first, *middle = pieces(text, frame_cuts)
    frames = [(1, first), *((0, part) for part in middle), (0x89, text), (0x80, b"")]
    stream = b"".join(bytes([kind, len(payload)]) + payload for kind, payload in frames)
    redactor = FrameRedactor(EchoRedactor(values))
    output = b"".join(map(redactor.feed, pieces(stream, cuts)))
    kinds, message, ping = [], b"", None
    while output:
        kind, payload, output = output[0], output[2 : 2 + output[1]], output[2 + output[1] :]
        if kind == 0x89:
            ping = payload
        else:
            kinds, message = [*kinds, kind], message + payload
    assert message == ping == masked(text, values)
    assert kinds in ([0x81], [1, *[0] * (len(kinds) - 2), 0x80])
