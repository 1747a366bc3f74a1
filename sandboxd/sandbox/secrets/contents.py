"""What a tool may see of a file that is named like a secret."""

import os
import re

from sandboxd.audit import credentials
from sandboxd.policy.secret_files import Kind
from sandboxd.sandbox.mounts import harmless
from sandboxd.sandbox.secrets import git_tokens

# PEM and its like; age; Rails's keys in hex; DER's PKCS #1 and #8, and SEC 1.
_PRIVATE_KEY = re.compile(
    rb"PRIVATE KEY|AGE-SECRET-KEY-|\A[0-9a-fA-F]{32,128}\s*\Z"
    rb"|\A\x30(?:\x82..|\x81.|.)\x02\x01[\x00\x01][\x02\x04\x30]",
    re.DOTALL,
)
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]++)["']?\s*(?:=|:\s|\s(?=["']))\s*["']?(?!\$)(?=[^\s"'])"""
)


def shown(kind: Kind, content: bytes) -> bytes | None:
    """The content itself if it holds no secret, and None if the file must not be opened."""
    if not content.strip():
        return content
    if kind == "secret":
        return None
    if kind == "key":
        return None if _PRIVATE_KEY.search(content) else content
    text = os.fsdecode(content)
    if kind == "git":
        return os.fsencode(git_tokens.redact(text))
    if not any(map(_has_credential, text.splitlines())):
        return content
    return os.fsencode(harmless.settings(text, "lines", ".*")) if kind == "settings" else None


def _has_credential(line: str) -> bool:
    line = line[:4096]
    if harmless.without_userinfo(line) != line or credentials.TOKEN_SHAPES.search(line):
        return True
    names = (name for name in _SETTING.findall(line) if name != "always-auth")
    return "PRIVATE KEY" in line or any(map(credentials.names_a_credential, names))
