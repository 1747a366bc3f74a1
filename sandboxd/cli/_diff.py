"""Unified diffs in bounded time. difflib is quadratic on ordinary input, so this runs `diff`."""

import os
import subprocess
from contextlib import suppress
from tempfile import NamedTemporaryFile

from sandboxd.base.errors import HostError, os_error_as

_SECONDS = 3
_NO_NEWLINE = b"\\ No newline at end of file"


def hunks(old: bytes, new: bytes) -> list[str]:
    """The lines of a unified diff, without its two header lines and without line ends."""
    if old == new:
        return []
    lines = None
    if old and new:
        # The shortest diff can be slow to find. Replacing every line is a correct diff too.
        with suppress(subprocess.TimeoutExpired):
            lines = _run_diff(old, new)
    return [line.decode(errors="backslashreplace") for line in lines or _replace_all(old, new)]


def _run_diff(old: bytes, new: bytes) -> list[bytes]:
    # The system's diff comes first, since a tool may write to directories on the user's PATH.
    env = {"PATH": f"{os.defpath}:{os.environ.get('PATH', '/bin')}", "LC_ALL": "C"}
    with os_error_as(HostError, "cannot run `diff` from diffutils"), NamedTemporaryFile() as file:
        file.write(old)
        file.flush()
        command = ["diff", "-a", "-u", file.name, "-"]
        done = subprocess.run(command, input=new, env=env, capture_output=True, timeout=_SECONDS)
    if done.returncode != 1:
        raise HostError(f"`diff` failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.split(b"\n")[2:-1]


def _replace_all(old: bytes, new: bytes) -> list[bytes]:
    ranges, body = [], []
    for sign, text in ((b"-", old), (b"+", new)):
        lines = text.removesuffix(b"\n").split(b"\n") if text else []
        ranges.append(sign + (b"1" if len(lines) == 1 else b"%d,%d" % (bool(lines), len(lines))))
        body += [sign + line for line in lines]
        if text and not text.endswith(b"\n"):
            body.append(_NO_NEWLINE)
    return [b"@@ %s %s @@" % tuple(ranges), *body]
