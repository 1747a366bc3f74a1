"""Looks for input on which a parser takes more than linear time, which coverage does not show.

It repeats a short piece of an input until that is long, and then four times as long.
"""

import random
import signal
import time

SIZE = 8 << 10
_NOTICEABLE_SECONDS, _ENDLESS_SECONDS, _MAX_RATIO = 0.08, 3, 9


def stretched(parts, size):
    before, piece, after = parts
    return before + piece * (size // len(piece)) + after


def search(target, inputs, seconds):
    """Returns how many it tried, and (before, piece, after) of a slow one or None."""
    chance, deadline, tried = random.Random(0), time.monotonic() + seconds, 0
    inputs = list(filter(None, inputs))
    while time.monotonic() < deadline:
        data = chance.choice(chance.choice([target.seeds, inputs or target.seeds]))
        start = chance.randrange(len(data))
        end = start + chance.choice([1, 1, 1, 2, 3, 4, 6, chance.randint(1, 40)])
        before = chance.choice([data[:start], data[:start], b""])
        parts = before, data[start:end], chance.choice([data[end:], data[end:], b"", b"\1"])
        tried += 1
        if all(_is_slow(target, parts) for _ in range(3)):
            return tried, parts
    return tried, None


def _is_slow(target, parts):
    long = _seconds(target, stretched(parts, 4 * SIZE))
    if long < _NOTICEABLE_SECONDS:
        return False
    return long >= _ENDLESS_SECONDS or long > _MAX_RATIO * _seconds(target, stretched(parts, SIZE))


class _EndlessError(BaseException):
    pass


def _seconds(target, data):
    def stop(*_):
        raise _EndlessError

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _ENDLESS_SECONDS)
    start = time.process_time()
    try:
        target.parse(data)
    except _EndlessError:
        return _ENDLESS_SECONDS
    except Exception as error:
        error.add_note(f"on {len(data)} bytes: {data[:200]!r} ... {data[-100:]!r}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return time.process_time() - start
