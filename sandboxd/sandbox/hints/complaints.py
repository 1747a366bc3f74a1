"""Finds the paths and programs that a tool's text complains of. It is only ever matched."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sandboxd.sandbox.hints.judge import Use

_MAX_LINES, _MAX_LENGTH = 100, 1000
_NEARBY = 4  # lines, for errors that give their cause after the path


def _any(words: str) -> re.Pattern[str]:
    return re.compile(words, re.IGNORECASE)


READ_ONLY = _any(r"read-?only (file ?system|database)|\bEROFS\b|resource busy|\bEBUSY\b")
_DENIED = _any(r"permission ?denied|not permitted|\bEACCES\b|\bEPERM\b|access ?denied")
ABSENT = _any(r"no ?such ?file|\bENOENT\b|not ?found|not exist|n't exist|nonexistent")
_CANNOT_OPEN = _any(r"(not|n't|unable to|failed to) (open|read|load|find|access)")
_COMPLAINT = _any(
    r"error|fatal|fail|cannot|can't|could ?n[o']t|unable|missing|invalid|unreadable|\bno \w|\bnot a"
)
WRITES = _any(
    r"(?<![\w/.-])(creat(e|ing)|writ(e|ing|able)|sav(e|ing)|touch|mkdir|tee|lock|output file)"
    r"(?![a-z]|[./]\w)|\.(write_|save|to_csv|mkdir|makedirs)|writeFile|OutputStream"
)
# What package managers say when they may not fetch what their cache lacks.
OFFLINE = _any(r"offline|\bENOTCACHED\b|GOPROXY=off|--frozen was|in (the )?cache")
_OPENS_TO_WRITE = re.compile(r"""open\(.{0,200}['"][wax][bt+]{0,2}['"]""")
_REMOVES = _any(r"\b(remove|unlink|rename|move|delete|rmdir)\b|busy")
_MAKES_DIRECTORY = _any(r"mkdir|makedirs|creat\w+ (leading )?director")
# A program goes on after a warning, but git may then have done half of its work.
_GIT = re.compile(r"^(error|fatal|warning): (unable|could not|cannot|failed)", re.MULTILINE)
_HARMLESS = _any(r'^\s*(File "|at |(\S+ )?\W?(debug|info)\b)|warn(ing)?\b')
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_QUOTED = re.compile(r"""(?<!\w)['"`\u2018\u201c]([^'"`\u2019\u201d]+)['"`\u2019\u201d]""")
_WORD = re.compile(r"""[^\s'"`\u2018\u2019\u201c\u201d()\[\]<>{},;=|&]+""")
_SUBJECT = re.compile(r"(?<!\S)(/.*)|\b(?:create|open|remove|mkdir|file|directory) (\S+)$|^(\S+)$")
_PROGRAM = re.compile(
    r"(?<![\w/.+-])([\w.+-]+)['\"\u2019]?(?:: (?:command |executable file )?not found"
    r"|: No such file or directory$| ENOENT$)"
    r"|(?:command not found: |No such file or directory: '|run program \")([\w.+-]+)(?:['\"]|$)"
)


class Complaint(NamedTuple):
    path: str  # as it was spelt
    use: Use
    line: str


def is_half_done(stderr: str) -> bool:
    """Whether git, although it succeeded, says that it could not do something."""
    return bool(_GIT.search(stderr) and (READ_ONLY.search(stderr) or _DENIED.search(stderr)))


def is_about_files(text: str) -> bool:
    return any(kind.search(text) for kind in (READ_ONLY, _DENIED, ABSENT, _CANNOT_OPEN))


def lines_of(text: str) -> list[str]:
    """The last lines, less those about what a program does without."""
    lines = (line[:_MAX_LENGTH] for line in _COLOUR.sub("", text).splitlines()[-_MAX_LINES:])
    return [one for one in lines if one.strip() and (_GIT.match(one) or not _HARMLESS.search(one))]


def programs(lines: list[str]) -> Iterator[str]:
    for line in reversed(lines):
        if found := _PROGRAM.search(line):
            yield found[1] or found[2]


def paths(lines: list[str], request: str) -> Iterator[Complaint]:
    """The last first. `request` is what the tool was asked, which may show what it meant to do."""
    for number, line in reversed(list(enumerate(lines))):
        is_plain = READ_ONLY.search(line) or _DENIED.search(line) or ABSENT.search(line)
        if not (is_plain or _COMPLAINT.search(line)) or not (names := _names(line)):
            continue
        cause = line if is_plain else "\n".join(lines[number : number + _NEARBY])
        before = "\n".join(lines[max(0, number - 2) : number + 1])
        is_refused = _DENIED.search(cause) or ABSENT.search(cause)
        means_to = WRITES.search(line) or _OPENS_TO_WRITE.search(before)
        if READ_ONLY.search(cause) or (is_refused and (means_to or _is_output(names[-1], request))):
            # Of a copy only the destination is written, but a move changes both ends.
            if _REMOVES.search(line):
                yield from (Complaint(name, "name", line) for name in names[-2:])
            else:
                use: Use = "tree" if _MAKES_DIRECTORY.search(before) else "change"
                yield Complaint(names[-1], use, line)
            continue
        for name in names:
            if _is_socket(line):
                yield Complaint(name, "connect", line)
            yield Complaint(name, "look", line)
        # "No such file" is also the answer to making one in a directory that is not there.
        if is_refused and (WRITES.search(before) or _OPENS_TO_WRITE.search(request)):
            yield Complaint(names[-1], "change", line)


def words(text: str) -> list[str]:
    """Those that look like paths."""
    found = (re.sub(r"^\w+://(?=/)", "", _without_position(one)) for one in _WORD.findall(text))
    return [word for word in found if re.search(r"/.|\.\w", word) and "://" not in word]


def _without_position(word: str) -> str:
    """As in "a.py:12:3:". Searching for an end would take quadratic time, so it is reversed."""
    return re.sub(r"^(\d++:)*", "", word.rstrip(":.!?")[::-1])[::-1]


def _names(line: str) -> list[str]:
    if quoted := [one for one in _QUOTED.findall(line) if not is_about_files(one) or "/" in one]:
        return [*(w for w in words(_QUOTED.sub("", line)) if w.startswith("/")), *quoted]
    # As in "sh: 1: cannot create NAME: Read-only file system", where NAME may hold spaces.
    *parts, last = line.split(": ")
    names = words(": ".join([*parts[len(parts) > 1 :], last]))
    if parts and not words(last) and (subject := _SUBJECT.search(parts[-1])):
        names += filter(None, [subject[1] or subject[2] or (subject[3] if parts[1:] else "")])
    return [name for name in names if not name.endswith(("Error", "Exception"))]


def _is_output(name: str, request: str) -> bool:
    last = re.escape(name.rpartition("/")[2])
    return bool(
        last and re.search(rf"(>|\s-o|--output=?) ?[^\s>]{{0,300}}{last}(?![\w./])", request)
    )


def _is_socket(line: str) -> bool:
    return bool(re.search(r"sock|connect|dial", line, re.IGNORECASE))
