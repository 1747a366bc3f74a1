from hypothesis import given
from hypothesis import strategies as st

from sandboxd.base.report import Outcome
from sandboxd.call.result import Result
from sandboxd.tools.output import Capture, Output

CHUNKS = st.lists(st.text("abc", max_size=30).map(str.encode), max_size=8)


@given(CHUNKS, st.integers(1, 60))
def test_a_capture_keeps_the_head_and_the_tail_however_they_arrive(chunks, limit):
    capture, whole = Capture(limit), b"".join(chunks).decode()
    for chunk in chunks:
        capture.add(chunk)
    if len(whole) <= limit:
        assert capture.text(limit) == whole
        assert capture.whole == whole.encode()
    else:
        head, tail = capture.text(limit).split(f"\n[... {len(whole) - limit} bytes cut ...]\n")
        assert (head, tail) == (whole[: limit // 2], whole[limit // 2 - limit :])
        assert capture.whole is None


@given(st.integers(0, 80), st.integers(0, 80), st.integers(1, 60))
def test_the_streams_share_the_limit_and_neither_crowds_the_other_out(out, err, limit):
    output = Output(limit)
    output.stdout.add(b"O" * out)
    output.stderr.add(b"E" * err)
    text = "".join(block["text"] for block in output.content([], Result(Outcome.OK)))
    assert text.count("O") + text.count("E") == min(out + err, limit)
    assert text.count("O") >= min(out, limit // 2)
    assert text.count("E") >= min(err, limit // 2)
    assert bool(output.denials()) == (out + err > limit)
