"""Finds the servers that an MCP host has disabled outside their own entries."""

import json
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sandboxd.admin.importing import hosts
from sandboxd.admin.importing.host_config import Entry, HostConfig, read_settings, table_at
from sandboxd.base.errors import ConfigError

_Findings = Iterator[tuple[Path, bool]]  # a file, and whether it disables the server


class DisabledServers:
    """Reads one MCP host's settings. A global server is checked for the current directory."""

    def __init__(self, file: HostConfig, home: Path) -> None:
        self._file, self._home = file, home
        self._files = {file.path: file.data}

    def skip_reason(self, entry: Entry) -> str | None:
        """Why this entry needs no import, or None if it does. Raises ConfigError."""
        if entry.skip_reason:
            return entry.skip_reason
        checks: dict[str, list[Callable[[Entry, Path], _Findings]]] = {
            "claude-code": [self._claude_code],
            "codex": [self._codex],
            "cursor": [self._cursor],
            "gemini": [self._gemini],
            "vscode": [self._vs_code],
            "copilot": [self._copilot],
            hosts.OTHER.client: [self._claude_code_lists, self._gemini_lists],
        }
        project = (entry.project or Path.cwd()).resolve()
        for check in checks.get(self._file.host.client, ()):
            if path := next((path for path, is_off in check(entry, project) if is_off), None):
                return f"it is disabled in {path}"
        return None

    def _claude_code(self, entry: Entry, project: Path) -> _Findings:
        user = hosts.moved("CLAUDE_CONFIG_DIR") or self._home / ".claude"
        paths = [self._home / ".claude.json", user / ".claude.json", user / "settings.json"]
        paths += [project / ".claude/settings.json", project / ".claude/settings.local.json"]
        paths += [user / "settings.local.json", Path("/etc/claude-code/managed-settings.json")]
        return self._claude_code_lists(entry, project, paths)

    def _claude_code_lists(
        self, entry: Entry, project: Path, paths: Sequence[Path] = ()
    ) -> _Findings:
        keys = ["disabledMcpServers"]
        keys += ["disabledMcpjsonServers"] if self._file.path.name != ".claude.json" else []
        command = [entry.table.get("command"), *_list(entry.table.get("args"))]
        rules = ({"serverName": entry.name}, {"serverCommand": command})

        def covers(rule: object) -> bool:
            pattern = rule.get("serverUrl") if isinstance(rule, dict) else None
            return rule in rules or bool(entry.url and fnmatchcase(entry.url, str(pattern)))

        allowed: dict[Path, bool] = {}
        for path in (self._file.path, *paths):
            data = table_at(self._read(path), ())
            projects = table_at(data, ("projects",))
            # Claude Code files a directory under the root of its repository.
            roots = [root for root in projects if _is_project(root, project, self._home)]
            for table in (data, *(table_at(projects, (root,)) for root in roots)):
                yield path, any(entry.name in _list(table.get(key)) for key in keys)
            yield path, any(map(covers, _list(data.get("deniedMcpServers"))))
            if isinstance(listed := data.get("allowedMcpServers"), list):
                allowed[path] = any(map(covers, listed))
        yield from ((path, not any(allowed.values())) for path in allowed)

    def _codex(self, entry: Entry, project: Path) -> _Findings:
        """Codex merges its files key by key, and the nearest file wins."""
        (user,) = hosts.expand("$CODEX_HOME", self._home)
        folders = [one / ".codex" for one in (project, *project.parents) if one != self._home]
        for path in (folder / "config.toml" for folder in (*folders, user, Path("/etc/codex"))):
            if "enabled" in (table := table_at(self._read(path), ("mcp_servers", entry.name))):
                yield path, table["enabled"] is False
                return

    def _gemini(self, entry: Entry, project: Path) -> _Findings:
        (user,) = hosts.expand("$GEMINI_CLI_HOME/.gemini", self._home)
        if self._file.path.name == hosts.GEMINI_EXTENSION:
            path = user / "extensions/extension-enablement.json"
            rules = table_at(self._read(path), (str(self._file.data.get("name")),)).get("overrides")
            here = [r for r in map(str, _list(rules)) if fnmatchcase(f"{project}/", r.lstrip("!"))]
            yield path, bool(here) and here[-1].startswith("!")
        path = user / "mcp-server-enablement.json"
        state = table_at(self._read(path), (entry.name.lower().strip(),))
        yield path, state.get("enabled") is False
        folders = (user, project / ".gemini", Path("/etc/gemini-cli"))
        yield from self._gemini_lists(entry, project, [one / "settings.json" for one in folders])

    def _gemini_lists(self, entry: Entry, _: Path, paths: Sequence[Path] = ()) -> _Findings:
        def names_it(names: object) -> bool:
            return entry.name.lower().strip() in [str(n).lower().strip() for n in _list(names)]

        for path in (self._file.path, *paths):
            data = table_at(self._read(path), ())
            mcp = table_at(data, ("mcp",))
            yield path, names_it(mcp.get("excluded")) or names_it(data.get("excludeMCPServers"))
            allowed = mcp.get("allowed", data.get("allowMCPServers"))
            yield path, bool(allowed) and not names_it(allowed)
            yield path, table_at(data, ("admin", "mcp")).get("enabled") is False

    def _copilot(self, entry: Entry, _: Path) -> _Findings:
        for name in ("settings.json", "config.json"):
            (path,) = hosts.expand(f"$COPILOT_HOME/{name}", self._home)
            disabled = table_at(self._read(path), ()).get("disabledMcpServers")
            yield path, entry.name in _list(disabled)

    def _cursor(self, entry: Entry, project: Path) -> _Findings:
        scope = rf"project-\d+-{re.escape(project.name)}" if entry.project else "user"
        own = re.compile(rf"{scope}-{re.escape(entry.name)}(:.*)?")
        for path in _databases(self._home / ".config/Cursor/User", project):
            for key in ("cursor/disabledMcpServers", "cursor/disabledGlobalMcpServers"):
                yield path, any(own.fullmatch(str(one)) for one in _stored(path, key))
        folder = re.sub(r"[^A-Za-z0-9]+", "-", str(project)).strip("-")
        path = self._home / ".cursor/projects" / folder / "mcp-disabled.json"  # of its CLI
        yield path, entry.name in _list(self._read(path))

    def _vs_code(self, entry: Entry, project: Path) -> _Findings:
        scope = r"ws\d+" if entry.project else "usrlocal"
        own = re.compile(rf"mcp\.config\.{scope}\.{re.escape(entry.name)}")
        every = [path for one in hosts.VS_CODE_USERS for path in hosts.expand(one, self._home)]
        for user in every if entry.project else [self._file.path.parent]:
            for path in (project / ".vscode/settings.json", user / "settings.json"):
                data = table_at(self._read(path), ())
                yield path, data.get("chat.mcp.enabled") is False
                yield path, data.get("chat.mcp.access") == "none"
            states = [
                (path, pair[1] is False)
                for path in _databases(user, project)
                for pair in _stored(path, "mcp.enablement")
                if len(_list(pair)) == 2 and own.fullmatch(str(pair[0]))
            ]
            yield from states[:1]  # the workspace's choice wins

    def _read(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = read_settings(path) if os.path.isfile(path) else {}
        return self._files[path]


def _is_project(root: str, project: Path, home: Path) -> bool:
    real = Path(root).resolve()
    return real == project or (project.is_relative_to(real) and not home.is_relative_to(real))


def _databases(user: Path, project: Path) -> Iterator[Path]:
    """The SQLite files with an editor's toggles: the workspace's, then the global one."""
    for path in user.glob("workspaceStorage/*/workspace.json"):
        if f'"file://{project}"' in unquote(path.read_text("utf-8", "replace")):
            yield path.with_name("state.vscdb")
    yield user / "globalStorage/state.vscdb"


def _stored(database: Path, key: str) -> list[Any]:
    if not os.path.isfile(database):
        return []
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            row = connection.execute("SELECT value FROM ItemTable WHERE key = ?", [key]).fetchone()
        return _list(json.loads(row[0])) if row else []
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise ConfigError(
            f"{database}: cannot tell which servers are disabled ({error}); close the editor"
        ) from None


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
