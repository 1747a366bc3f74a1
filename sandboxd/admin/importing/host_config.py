"""Reads the server entries in an MCP host's config file, and rewrites them in place."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from sandboxd.admin.importing import entry_forms, hosts, jsonc
from sandboxd.base.errors import ConfigError
from sandboxd.config.document import Document
from sandboxd.config.files import read_text

Location = tuple[str, ...]
MAX_CHARACTERS = 64 * 1024**2  # Claude Code keeps much else in its file
MAX_SERVERS = 200
_SECTIONS = (
    ("mcpServers",),
    ("servers",),
    ("mcp", "servers"),
    ("mcp_servers",),
    ("context_servers",),
)
_URL_KEYS = ("httpUrl", "url", "serverUrl")
# What the hosts' entries say about reaching a remote server.
REMOTE_KEYS = (
    *(*_URL_KEYS, "type", "transport", "headers", "oauth", "auth", "authProviderType", "scopes"),
    *("http_headers", "env_http_headers", "bearer_token", "bearer_token_env_var", "oauth_resource"),
)
_TOML_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|#([^\r\n]*)""")


@dataclass(frozen=True)
class Entry:
    location: Location
    table: Mapping[str, Any]  # in the usual form, whatever the host's own is
    project: Path | None  # set if the host offers it in one project only

    @property
    def name(self) -> str:
        return self.location[-1]

    @property
    def url(self) -> str | None:
        """Set if the host connects to the server itself."""
        urls = (self.table[key] for key in _URL_KEYS if self.table.get(key))
        return None if "command" in self.table else next(map(str, urls), None)

    @property
    def is_sandboxed(self) -> bool:
        return re.search(r"(^|[/ ])sandboxd(@\S+)? mcp( |$)", self._command_line) is not None

    @property
    def shim_client(self) -> str | None:
        """The `--client` of this entry, if it runs `sandboxd mcp` without `--only`."""
        line = self._command_line
        found = re.search(r" --client[ =](\S+)", line)
        return found[1] if found and self.is_sandboxed and " --only" not in line else None

    @property
    def _command_line(self) -> str:
        args = self.table.get("args")
        words = [self.table.get("command"), *(args if isinstance(args, list) else ())]
        return " ".join(map(str, words))

    @property
    def skip_reason(self) -> str | None:
        """Why this entry needs no import, or None if it does."""
        if "command" not in self.table and not self.url:
            if "settings" in self.table:
                return "an extension of the host starts it"
            return "it has no command"
        enabled, disabled = self.table.get("enabled"), self.table.get("disabled")
        if enabled in (False, "false") or disabled in (True, "true"):
            return "it is disabled"
        return "it is sandboxed already" if self.is_sandboxed else None


class HostConfig:
    def __init__(self, path: Path, home: Path, saved: Path | None = None) -> None:
        """Raises ConfigError. `saved` is a copy to read in place of the file."""
        self.path = path
        self.host, project = hosts.identify(path, home)
        self.text = read_text(saved or path, MAX_CHARACTERS)
        self.data = self._parse(self.text)
        self.entries = {entry.location: entry for entry in self._entries(project, home)}
        if len(self.entries) > MAX_SERVERS:
            raise ConfigError(f"{path}: has more than the limit of {MAX_SERVERS} servers")

    def changed(self, changes: Mapping[Location, Mapping[str, Any]]) -> str:
        """Returns the file's text with these keys set. Comments and other settings stay."""
        text, expected = self.text, self._parse(self.text)
        for entry, wanted in changes.items():
            inner, own = entry_forms.own(self.host, table_at(expected, entry), wanted)
            table = table_at(expected, location := (*entry, *inner))
            values, stale = _with_transport(table, own)
            if self.host is hosts.CODEX:
                text = _update_toml(text, location, values, stale)
            else:
                text = jsonc.update(text, location, values)
                for key in stale:
                    text = jsonc.put(text, (*location, key), None)
            table.update(values)
            for key in stale:
                del table[key]
        if self._parse(text) != expected:
            raise ConfigError(f"{self.path}: is laid out in a way that cannot be rewritten safely")
        return text

    def _parse(self, text: str) -> dict[str, Any]:
        data = parse_settings(text, self.path)
        if not isinstance(data, dict):
            raise ConfigError(f"{self.path}: must hold an object, with the servers in `mcpServers`")
        return data

    def _entries(self, project: Path | None, home: Path) -> Iterator[Entry]:
        sections: dict[Location, Path | None] = dict.fromkeys(_SECTIONS, project)
        if self.host is hosts.OPENCODE and not table_at(self.data, ("mcp", "servers")):
            sections["mcp",] = project
        for root in table_at(self.data, ("projects",)):
            own = None if home.is_relative_to(root) else Path(root)
            sections["projects", root, "mcpServers"] = own
        for section, scope in sections.items():
            for name in table_at(self.data, section):
                table = entry_forms.usual(self.host, table_at(self.data, (*section, name)))
                yield Entry((*section, name), table, scope)


def read_settings(path: Path) -> Any:
    """Parses one of an MCP host's other settings files. Raises ConfigError."""
    text = read_text(path, MAX_CHARACTERS)
    return parse_settings(text, path) if text.strip() else {}


def parse_settings(text: str, path: Path) -> Any:
    if path.suffix.lower() == ".toml":
        return Document(text, str(path)).data
    try:
        return jsonc.loads(text)
    except RecursionError:
        raise ConfigError(f"{path}: is nested too deeply") from None
    except ValueError as error:
        # Not the line itself, which may hold a token.
        raise ConfigError(f"{path}: is not valid JSON: {error}") from None


def table_at(data: Any, location: Location) -> dict[str, Any]:
    """The table at a nested key, or an empty one."""
    for step in location:
        data = data.get(step) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _with_transport(
    table: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[Mapping[str, Any], list[str]]:
    """The keys to set and to remove, where a command takes a URL's place or gives it back."""
    stale: tuple[str, ...] = ()
    if "command" in values and "command" not in table:
        values, stale = {**({"type": "stdio"} if "type" in table else {}), **values}, REMOTE_KEYS
    elif values.keys() & _URL_KEYS:
        stale = ("command", "args", "env", "environment", "env_vars", "type")
    return values, [key for key in stale if key in table and key not in values]


def _update_toml(
    text: str, location: Location, values: Mapping[str, Any], stale: Sequence[str] = ()
) -> str:
    body = text.removeprefix("\ufeff")
    document = tomlkit.parse(body)
    entry = table_at(document, location)
    for key in stale:
        del entry[key]
    for key, value in values.items():
        old = entry.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            for name in [name for name in old if name not in value]:
                del old[name]
            old.update(value)
        elif isinstance(value, dict):
            entry[key] = inline = tomlkit.inline_table()
            inline.update(value)
        elif isinstance(old, tomlkit.items.Array) and isinstance(value, list):
            entry[key] = _with_comments(value, old)
        else:
            entry[key] = value
    return text[: len(text) - len(body)] + document.as_string()


def _with_comments(values: list[Any], old: tomlkit.items.Array) -> tomlkit.items.Array:
    """An array of these values, which keeps the comments of the old one."""
    comments = [found[1].strip() for found in _TOML_COMMENT.finditer(old.as_string()) if found[1]]
    items = [tomlkit.item(value).as_string() for value in values]
    # From text, as tomlkit takes quadratic time to add to an array.
    if not comments:
        return tomlkit.array(f"[{', '.join(items)}]")
    lines = [*(f"# {comment}" for comment in comments), *(f"{item}," for item in items)]
    return tomlkit.array("\n    ".join(["[", *lines]) + "\n]")
