"""Writes the advice in a denial's hint, and reads it back for `profile learn`.

A report carries the advice only as text, so both directions are kept together here.
"""

import json
import re
import shlex

TOOLCHAINS = "set toolchains = true in the profile"
_ADD = re.compile(r"add \"(?P<entry>[^\"]+)\" to the profile's `(?P<key>\w+)`")
_SET = re.compile(r'set (?P<key>[\w.]+) = \[(?P<entry>"(?:[^"\\]|\\.)*")\] in the profile\Z')


def add_hostname(key: str, entry: str) -> str:
    return f'add "{entry}" to the profile\'s `{key}`'


def set_list(key: str, entry: str) -> str:
    return f"set {key} = [{json.dumps(entry, ensure_ascii=False)}] in the profile"


def as_flag(hint: str, profile: str = "default") -> str | None:
    """The option of `sandboxd run` that does what a hint advises."""
    if hint.endswith(TOOLCHAINS) and profile == "default":
        return "--profile project-read"
    key, entry = parse(hint) or ("", "")
    if key not in ("read", "write", "network", "publish"):
        return None
    plain = re.sub(r"\{([{$*])(?:(?<=\{\{)|\})|\}(\})", r"\1\2", entry)  # undoes `literal`
    return f"--{key} {shlex.quote(plain)}"


def parse(hint: str) -> tuple[str, str] | None:
    """The profile's key and the entry that a hint advises adding, if it does."""
    if found := _SET.search(hint):
        return found["key"], json.loads(found["entry"])
    return (found["key"], found["entry"]) if (found := _ADD.search(hint)) else None
