"""Takes the credentials out of settings. Comments go too, since they often hold old ones."""

import re
import tomllib
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import tomlkit

from sandboxd.audit import credentials

# A bare name before `@` is a token over HTTP, and only a user's name over SSH.
_USERINFO = re.compile(r"(?<=://)[^\s/]*@")
# The sandbox needs no proxy, and their addresses often hold passwords.
_LEFT_OUT = re.compile(
    r"(?:^|[^a-z])(?:key|keyfile|headers?|servers|proxies)$|authident$|(?<!go)(?<!gono)proxy"
    r"|credential"
)
_NAME = re.compile(r"(?:- )?(.*?)\s*(?:=|:\s|:$|\s|$)")


def value(name: str, text: str) -> str | None:
    """The setting as a tool may see it, or None if it may not."""
    text = without_userinfo(text)
    return None if is_private(name) or credentials.find(text) else text


def is_private(name: str) -> bool:
    return credentials.names_a_credential(name) or bool(_LEFT_OUT.search(name.lower()))


def without_userinfo(text: str) -> str:
    def kept(match: re.Match[str]) -> str:
        is_ssh = text.endswith("ssh://", 0, match.start())
        return re.sub(r":.*", "@", match[0]) if is_ssh else ""

    return _USERINFO.sub(kept, text)


def settings(text: str, format: str, keep: str) -> str:
    """A file that cannot be parsed becomes one that its tool will not parse either."""
    try:
        return _FORMATS[format](text, re.compile(keep))
    except (ValueError, LookupError, RecursionError, ElementTree.ParseError):
        return f"sandboxd could not read the user's own file as {format}\n"


def _lines(text: str, keep: re.Pattern[str]) -> str:
    """INI, YAML and the like. What is indented beneath a line shares its fate."""
    kept, dropped_at = [], None
    for line in text.splitlines():
        content = line.strip()
        depth = len(line) - len(line.lstrip())
        if not content or content[0] in "#;" or (dropped_at is not None and depth > dropped_at):
            continue
        content = re.sub(r"(?<!\s)\s++[#;].*", "", content)
        name = next(_NAME.finditer(content))[1].strip("\"'")
        is_url = "://" in name  # an entry of a list
        cleaned = value("" if is_url else name, content) if keep.fullmatch(name) else None
        dropped_at = depth if cleaned is None else None
        if cleaned is not None:
            kept.append(f"{line[:depth]}{cleaned}\n")
    return "".join(kept)


def _toml(text: str, keep: re.Pattern[str]) -> str:
    def cleaned(name: str, item: Any) -> Any:
        if is_private(name):
            return None
        if isinstance(item, dict):
            pairs = ((without_userinfo(key), cleaned(key, one)) for key, one in item.items())
            return {key: one for key, one in pairs if one is not None}
        if isinstance(item, list):
            return [one for one in (cleaned(name, one) for one in item) if one is not None]
        return value(name, item) if isinstance(item, str) else item

    tables = {name: item for name, item in tomllib.loads(text).items() if keep.fullmatch(name)}
    return tomlkit.dumps(cleaned("", tables))


def _xml(text: str, _keep: re.Pattern[str]) -> str:
    root = ElementTree.fromstring(text)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib.clear()
    for parent in root.iter():
        for child in list(parent):
            child.text = value(child.tag, child.text or "")
            if child.text is None:
                parent.remove(child)
    return ElementTree.tostring(root, encoding="unicode")


_FORMATS: dict[str, Callable[[str, re.Pattern[str]], str]] = {
    "lines": _lines,
    "toml": _toml,
    "xml": _xml,
}
