"""Takes the credentials out of a repository's config, and puts them back after a tool's change."""

import os
import re
from contextlib import ExitStack
from difflib import SequenceMatcher

from sandboxd.audit import credentials
from sandboxd.policy import git_config
from sandboxd.sandbox.mounts import harmless

_MAX_BYTES = 1 << 20
_HIDDEN = "\t# sandboxd hides a credential here"
_PRIVATE = re.compile(
    r"\s*+(?P<header>\[.*?\])?[\s#;]*+"
    r"(?:(?:extraheader|[\w-]*(?:pass|passwd|password|token|secret|apikey))\s*="
    r"|helper\s*=.*(?:password|\\$))",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Line for line, which is how `restore` finds its way back."""
    lines, goes_on = [], False
    for line in text.split("\n"):
        if goes_on or (private := _PRIVATE.match(line)):
            header = "" if goes_on or not private else private["header"] or ""
            goes_on, line = line.rstrip("\r").endswith("\\"), header + _HIDDEN
        line = harmless.without_userinfo(line)
        line = re.sub(r"(?i)[?&][\w-]*(token|key|password|sig)=[^\s\"&]*", "", line)
        lines.append(credentials.TOKEN_SHAPES.sub("", line))
    return "\n".join(lines)


def restore(real: str, new: str) -> str:
    """`new`, with the real line for each that the tool left alone. Raises ValueError."""
    originals, lines = real.split("\n"), new.split("\n")
    matcher = SequenceMatcher(None, redact(real).split("\n"), lines[:])
    for old, at, size in matcher.get_matching_blocks():
        lines[at : at + size] = originals[old : old + size]
    merged = "\n".join(lines)
    # A line means something else in another section: a header could go to another host.
    if _risky(merged) != _risky(real) or redact(merged) != redact(new):
        raise ValueError("it would move or remove a credential")
    return merged


def write_back(path: str, seen: bytes, new: bytes) -> None:
    """`seen` is what the tool started from. Raises OSError and ValueError."""
    from sandboxd.supervisor.files import Files  # `redact` also serves clients without Linux

    with ExitStack() as stack:
        stack.callback(os.close, root := os.open("/", os.O_PATH))
        files = Files(root)
        files.create(f"{path}.lock", 0o600, b"")
        stack.callback(files.remove, f"{path}.lock")
        real = os.fsdecode(files.read(path, _MAX_BYTES))
        if redact(real) != redact(os.fsdecode(seen)):
            raise ValueError("the file was changed outside meanwhile")
        if len(new) > _MAX_BYTES:
            raise ValueError("it is too large")
        merged = os.fsencode(restore(real, os.fsdecode(new)))
        # In place: replacing the file would take the mask off in every running sandbox.
        with open(files.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
            file.write(merged)
            file.truncate()


def _risky(text: str) -> list[git_config.Setting]:
    return [one for one in git_config.parse(text) if not one.is_harmless]
