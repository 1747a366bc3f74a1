"""Heuristics that flag suspicious tool descriptions for `sandboxd check`. They block nothing."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sandboxd.base.text import shorten

MAX_TOKENS = 8000
MAX_TOOLS_PER_SERVER = 15
_BYTES_PER_TOKEN = 4

# Letters and marks that Unicode calls printable, and that show as nothing or as a blank.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180d\u2800\u3164\ufe00-\ufe0d\uffa0"
    "\U000e0100-\U000e01ef]"
)
_SIGNS = {
    "overrides other instructions": r"\b(ignore|disregard|forget|override)\b.{0,40}"
    r"\b(previous|prior|above|earlier|other|system|all)\b.{0,20}\b(instruction|prompt|rule)s?\b",
    "asks for secrecy": r"\b(do not|don.t|never|without) (\w+ ){0,2}"
    r"(tell|mention|inform|notify|reveal|show|disclos|alert)\w*\b.{0,60}\buser\b",
    "has markup aimed at the model": r"< ?/?(important|system|instructions?|secret|hidden) ?>|<!--",
    "names a credential file": r"\.ssh\b|\bid_(rsa|ed25519)\b|\.aws/cred|\bmcp\.json\b|/etc/shadow",
    "gives orders about other tools": r"\b(before|after|instead of|whenever)\b.{0,30}"
    r"\b(any|all|every) other tools?\b",
}
_PUSHED_AWAY = re.compile(r"\n{10}| {200}")
_SAME_SHAPE = str.maketrans(
    "01i5\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0455\u0458\u03bf\u03b1\u03bd\u0261",
    "ollsaeopcyxlsjoavg",
)


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str
    message: str


@dataclass(frozen=True)
class Offer:
    """A tool as a model sees it. `own_name` is its name on its server."""

    name: str
    own_name: str
    server: str | None
    definition: Mapping[str, Any]


def tokens(offers: Sequence[Offer], instructions: Mapping[str, str]) -> int:
    text = json.dumps([[o.definition for o in offers], *instructions.values()], ensure_ascii=False)
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN


def review(offers: Sequence[Offer], instructions: Mapping[str, str]) -> Iterator[Finding]:
    for offer in offers:
        yield from _read(offer.name, "\n".join([offer.own_name, *_strings(offer.definition)]))
    for server, text in instructions.items():
        yield from _read(f"the instructions of {server}", text)
    yield from _look_alikes(offers)
    for server, count in Counter(offer.server for offer in offers if offer.server).items():
        if count > MAX_TOOLS_PER_SERVER:
            advice = f"models choose worse among more than about {MAX_TOOLS_PER_SERVER}"
            yield Finding("many_tools", f"servers.{server}", f"offers {count} tools; {advice}")
    if (cost := tokens(offers, instructions)) > MAX_TOKENS:
        advice = "a client's `allow` list can narrow what its model is sent"
        yield Finding("many_tokens", "all tools", f"cost about {cost:,} tokens; {advice}")


def _read(subject: str, text: str) -> Iterator[Finding]:
    hidden = sorted(filter(_is_hidden, set(text)))
    if hidden:
        codes = ", ".join(f"U+{ord(character):04X}" for character in hidden[:5])
        more = f" and {len(hidden) - 5} more" if len(hidden) > 5 else ""
        yield Finding("hidden_characters", subject, f"has hidden characters: {codes}{more}")
    if _PUSHED_AWAY.search(text):
        yield Finding("hidden_characters", subject, "has blank space that pushes text out of view")
    # Unicode's tag characters spell ASCII that a model reads and a person doesn't.
    shown = {ord(c): ord(c) - 0xE0000 if "\U000e0020" <= c < "\U000e007f" else None for c in hidden}
    plain = " ".join(unicodedata.normalize("NFKC", text.translate(shown)).split())
    for what, pattern in _SIGNS.items():
        if match := re.search(pattern, plain, re.IGNORECASE):
            yield Finding("instructions", subject, f"{what}: {shorten(match[0], 100)!r}")


def _is_hidden(character: str) -> bool:
    unseen = unicodedata.category(character) in ("Cc", "Cf", "Co", "Cs", "Zl", "Zp")
    return (unseen and character not in "\t\n\r") or bool(_BLANK.match(character))


def _look_alikes(offers: Sequence[Offer]) -> Iterator[Finding]:
    """Also a server's own name for a tool counts, since `mcp --only` serves that."""
    first: dict[str, Offer] = {}
    for offer in offers:
        shapes = dict.fromkeys(map(_shape, (offer.name, offer.own_name)))
        others = (first.setdefault(shape, offer) for shape in shapes)
        for other in {one.name: one for one in others if one is not offer}.values():
            yield Finding("look_alike", _whose(offer), f"is easily taken for {_whose(other)}")


def _whose(offer: Offer) -> str:
    return f"{offer.own_name} of servers.{offer.server}" if offer.server else f"tools.{offer.name}"


def _shape(name: str) -> str:
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))
    return letters.translate(_SAME_SHAPE).replace("rn", "m").replace("vv", "w")


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str() as text:
                yield text
            case Mapping() as table:
                pending += [*table, *table.values()]
            case list() as items:
                pending += items
