"""Ranks tools against a few words, with SQLite's FTS5."""

import difflib
import math
import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from sandboxd.call.connection import Json
from sandboxd.parsing.arguments import as_object

_MAX_WORDS = 32
_MAX_INDEXED = 2000  # characters of a description, and of the parameters
_FIELDS = {"name": 1.0, "server": 1.0, "summary": 0.7, "description": 0.3, "parameters": 0.2}
_SATURATION = 1.2  # how soon a word gains little from being in yet another field
_COVERED = 0.5  # the bonus for a name that has no words but the query's
_TOPIC = 1.0  # the bonus for the server whose tools use the query's words most
_SYNONYM = 0.8  # what a word of the same meaning counts for
_FILLERS = frozenset(
    """a about all an and any are as at be by can could do does for from has have how i in into is
    it its me my need of on or our please should so some that the their them there these this to
    tool us use using want was we what when where which who will with would you your""".split()  # noqa: SIM905
)
# Servers and models choose differently among these. None is particular to one product.
_SAME_MEANING = [
    line.split()
    for line in """
        create add new make open generate post insert start schedule
        get read fetch retrieve show view see look display inspect details info
        list show see enumerate browse
        search find query look locate lookup
        update edit change modify set patch rename alter
        delete remove erase drop destroy discard clear
        send post publish share
        run execute evaluate trigger launch
        stop cancel abort end close
        copy duplicate clone
        move transfer relocate
        write save store remember persist memory
        watch monitor track follow subscribe
        dialog popup alert modal prompt
        field property attribute column
        pr pull
        mr merge
        upload attach push
        reply respond answer
        navigate go visit open
        diff difference compare changes
        folder directory dir
        user member people person account
        comment note remark
        issue ticket bug
        repository repo project
        file document
        record row entry item object
        image picture photo screenshot
        chart graph plot diagram
        event meeting appointment
        history log activity event audit
        website site web page url
        organization org company
        database db table
        message msg
        email mail
    """.strip().splitlines()
]


class ToolIndex:
    """Over pairs of a definition and its server. Any one thread at a time may use it.

    Each field has a table of its own, so that a long description does not devalue a name.
    """

    def __init__(self, tools: Sequence[tuple[Json, str]]) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._names = [str(definition["name"]).casefold() for definition, _ in tools]
        self._servers = [server for _, server in tools]
        rows = [_row(definition, server) for definition, server in tools]
        self._texts = [" ".join(row) for row in rows]
        self._name_lengths = [max(1, len(set(row[0].split()) - _FILLERS)) for row in rows]
        self._vocabulary = sorted({word for row in rows for word in " ".join(row[:3]).split()})
        for column, field in enumerate(_FIELDS):
            self._database.execute(
                f"CREATE VIRTUAL TABLE {field} USING fts5(text, tokenize='porter unicode61')"
            )
            self._database.executemany(
                f"INSERT INTO {field}(rowid, text) VALUES (?, ?)",
                [(number, row[column]) for number, row in enumerate(rows)],
            )

    def __del__(self) -> None:
        self._database.close()

    def search(self, query: str, limit: int) -> list[int]:
        """The positions of the best tools. One that the query names comes first."""
        words = list(dict.fromkeys(_words(query[:1000]).split()))
        words = ([word for word in words if word not in _FILLERS] or words)[:_MAX_WORDS]
        scores, in_name = defaultdict[int, float](float), Counter[int]()
        topics = defaultdict[str, float](float)
        for word in words:
            found, named = self._score(word)
            in_name.update(named)
            # A word that only one server's tools use speaks for all of that server's tools.
            total = sum(found.values())
            for number, score in found.items():
                scores[number] += score
                topics[self._servers[number]] += score / total
        spelt = set(re.findall(r"[\w.-]+", query.casefold()))
        is_a_name = {name for name in spelt if len(spelt) == 1 or not name.isalpha()}
        exact = {number for number, name in enumerate(self._names) if name in is_a_name}

        def rank(number: int) -> tuple[bool, float]:
            covered = min(1, in_name[number] / self._name_lengths[number])
            score = scores[number] * (1 + _COVERED * covered)
            return number in exact, score + _TOPIC * topics[self._servers[number]]

        return sorted(sorted(scores.keys() | exact), key=rank, reverse=True)[:limit]

    def _score(self, word: str) -> tuple[dict[int, float], set[int]]:
        """What one word counts for each tool, and the tools whose names have it."""
        best: dict[int, float] = {}
        named: set[int] = set()
        most = math.inf
        for term in (word, *self._alternatives(word)):
            strengths = defaultdict[int, float](float)
            for field, weight in _FIELDS.items():
                matches = self._matches(field, term)
                top = max(matches.values(), default=0)
                for number, score in matches.items():
                    strengths[number] += weight * (1 + score / top) / 2
                named.update(matches if field == "name" else ())
            if not strengths:
                continue
            # A rare word says more, but a rare synonym says no more than the word itself.
            rarity = min(most, math.log(1 + len(self._names) / sum(strengths.values())))
            most = rarity if term == word else most
            for number, strength in strengths.items():
                score = rarity * strength / (strength + _SATURATION)
                best[number] = max(best.get(number, 0), score * (1 if term == word else _SYNONYM))
        # Some scripts have no spaces, so a word may lie within what FTS5 took for one.
        if not best and not word.isascii():
            best = {number: 1.0 for number, text in enumerate(self._texts) if word in text}
        return best, named

    def _alternatives(self, word: str) -> list[str]:
        forms = {word, word.removesuffix("s")}
        others = {one for group in _SAME_MEANING if forms & set(group) for one in group}
        if not (others or any(self._matches(field, word) for field in _FIELDS)):
            # It is misspelt, or cut short.
            others = set(difflib.get_close_matches(word, self._vocabulary, 2, 0.85))
            others.update([one for one in self._vocabulary if one.startswith(word)][:4])
        return sorted(others - {word})

    def _matches(self, field: str, term: str) -> dict[int, float]:
        sql = f"SELECT rowid, -bm25({field}) FROM {field} WHERE {field} MATCH ?"
        return dict(self._database.execute(sql, [f'"{term}"']))


def _row(definition: Json, server: str) -> tuple[str, ...]:
    description = str(definition.get("description") or "").strip()[:_MAX_INDEXED]
    summary, *rest = re.split(r"(?<=[.!?])\s|\n\n", description, maxsplit=1)
    title = definition.get("title") or as_object(definition.get("annotations")).get("title") or ""
    name = [
        word for word in _words(definition["name"]).split() if word not in _words(server).split()
    ]
    parameters = " ".join(_parameters(as_object(definition.get("inputSchema"))))[:_MAX_INDEXED]
    texts = (server, f"{str(title)[:200]} {summary}", "".join(rest), parameters)
    return " ".join(name), *map(_words, texts)


def _parameters(schema: Json) -> Iterable[str]:
    for name, one in as_object(schema.get("properties")).items():
        choices = as_object(one).get("enum")
        yield name
        yield from map(str, choices[:32] if isinstance(choices, list) else ())
        yield str(as_object(one).get("description", ""))[:120]


def _words(text: str) -> str:
    """Only letters and digits, so nothing is FTS5 syntax. `getUser` is also `get user`."""
    words: list[str] = []
    for word in re.findall(r"[^\W_]+", text):
        parts = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", word)
        # A capital at its start makes it a name, such as GitHub, which people write as one word.
        words += [parts] if word[0].islower() or parts == word else [word, parts]
    return " ".join(words).casefold()
