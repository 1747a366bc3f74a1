"""Keeps the values of sensitive arguments out of what is stored and shown."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from sandboxd.audit import credentials
from sandboxd.base.json_values import strings_in
from sandboxd.policy.subjects import Subject

MASK = "[sensitive]"
_MAX_WORDS = 256
_NAME_MEMBERS = ("name", "key", "header")
_OPTION = re.compile(r"--?[\w-]+")


def paths(listed: Iterable[str], subject: Subject) -> list[str]:
    """The sensitive arguments: those listed in the config and those marked in the schema."""
    marked = [
        name
        for name, schema in subject.parameters.items()
        if isinstance(schema, Mapping)
        and (schema.get("writeOnly") is True or schema.get("format") == "password")
    ]
    return [*listed, *marked]


def masked(value: Any, paths: Iterable[str], found: list[Any] | None = None) -> Any:
    """A copy without what lies at each dotted path. The values taken out are added to `found`."""
    if not (paths := list(paths)):
        return value
    if isinstance(value, list):
        return [masked(item, paths, found) for item in value]
    if not isinstance(value, Mapping):
        # Not the expected object, but it may still contain the value.
        return _take(value, found)
    return {
        name: _take(item, found)
        if name in paths
        else masked(item, (p[len(name) + 1 :] for p in paths if p.startswith(f"{name}.")), found)
        for name, item in value.items()
    }


def without_credentials(value: Any, found: list[Any]) -> Any:
    """A copy with all that looks like a credential masked. The values are added to `found`."""
    if isinstance(value, str):
        return _mask_spans(value, credentials.find(value), found)
    if isinstance(value, list):
        return _mask_list(value, found)
    if not isinstance(value, Mapping):
        return value
    # As in a list of headers or variables: {"name": "Authorization", "value": "..."}.
    label = next((v for k, v in value.items() if k.lower() in _NAME_MEMBERS), None)
    copy = {}
    for name, item in value.items():
        meaning = label if isinstance(label, str) and name.lower() in ("value", "values") else name
        copy[name] = _mask_member(meaning, item, found)
    return copy


def _mask_member(name: str, value: Any, found: list[Any], *, inherited: bool = False) -> Any:
    """Masks a value if its name suggests a credential, or it is `inherited` from one."""
    named = credentials.names_a_credential(name)
    # A script can run what an environment variable holds.
    may_run = (name.isupper() or not named) and isinstance(value, str)
    if not (named or inherited) or (may_run and credentials.looks_like_code(value)):
        return without_credentials(value, found)
    if isinstance(value, Mapping):
        return {key: _mask_member(key, item, found, inherited=True) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_member(name, item, found, inherited=True) for item in value]
    return value if value in (None, "") or isinstance(value, bool) else _take(value, found)


def _mask_list(items: list[Any], found: list[Any]) -> list[Any]:
    """Masks a list, which may be a command line or a header's name and value."""
    copy: list[Any] = []
    program = before = ""
    sets_variable = False
    for item in items:
        if not isinstance(item, str):
            copy.append(without_credentials(item, found))
            before = ""
            continue
        is_pair = len(items) == 2 and before.replace("-", "_").isidentifier()
        option = before if _OPTION.fullmatch(before) else ""
        is_flag = item.startswith("--") or (item.startswith("-") and len(item) < 6)
        variable, equals, rest = item.partition("=")
        is_variable = bool(equals) and variable.isidentifier() and sets_variable
        if credentials.looks_like_code(item) and not (is_pair and "cookie" in before.lower()):
            copy.append(without_credentials(item, found))
        elif (is_pair or option) and not is_flag and credentials.names_a_credential(before):
            copy.append(_take(item, found))
        elif is_variable and credentials.names_a_credential(variable):
            copy.append(f"{variable}={_take(rest, found)}")
        elif (option and program) or item.startswith("-"):
            copy.append(_mask_word(program, option, item, found))
        else:
            copy.append(without_credentials(item, found))
        before = item
        in_container = item == "-e" and items[0] in ("docker", "podman")
        sets_variable = is_variable or in_container or item in ("env", "--env")
        if (name := item.rpartition("/")[2]) in credentials.CLIENTS:
            program = name
        elif item == "login":
            program = "docker login"
    return copy


def _mask_word(program: str, option: str, word: str, found: list[Any]) -> str:
    """Reads one word of a command line as it would stand, quoted, in a script."""
    name, equals, rest = word.partition("=")
    # After `-c` or `-e` the word may be a script.
    is_option = equals and _OPTION.fullmatch(name) and not re.fullmatch(r"-\w*[ce]", option)
    if is_option and credentials.names_a_credential(name):
        return f"{name}={_take(rest, found)}"
    quote = "" if word.startswith("-") else '"' if "'" in word else "'"
    start = f"{program} {option if quote else ''} {quote}"
    spans = credentials.find(f"{start}{word}{quote}")
    inside = [(a - len(start), b - len(start)) for a, b in spans if a >= len(start)]
    return _mask_spans(word, inside, found)


def _mask_spans(text: str, spans: list[credentials.Span], found: list[Any]) -> str:
    parts: list[str] = []
    position = 0
    for start, end in spans:
        parts += text[position:start], _take(text[start:end], found)
        position = end
    return "".join([*parts, text[position:]])


def without(values: list[Any], text: str) -> str:
    """Masks each of the values in the text, in any case and also percent-encoded."""
    words = {str(value) for value in values if type(value) is int} | set(strings_in(values))
    # A value of one or two characters would mask the wrong things.
    words = {word for word in words if 2 < len(word) <= len(text)}
    words |= {quote(word, safe, errors="surrogatepass") for word in words for safe in ("", "/")}
    for word in sorted(words, key=len, reverse=True)[:_MAX_WORDS]:
        text = re.sub(re.escape(word), MASK, text, flags=re.IGNORECASE)
    return text


def _take(value: Any, found: list[Any] | None) -> str:
    if found is not None:
        found.append(value)
    return MASK
