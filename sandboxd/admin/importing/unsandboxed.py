"""Finds every server that the user's MCP hosts would start, and says where it did not look."""

import json
import os
import re
import shlex
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import chdir, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from sandboxd.admin.importing import hosts
from sandboxd.admin.importing.disabled import DisabledServers
from sandboxd.admin.importing.host_config import Entry, HostConfig, read_settings, table_at
from sandboxd.audit import masking
from sandboxd.base.errors import ConfigError

DEPTH = 4
MAX_DIRECTORIES = 50_000
_SKIPPED = {"node_modules", "site-packages", "__pycache__"}
_EDITORS = ("Code", "Code - Insiders", "VSCodium", "Cursor", "Windsurf")
_STORAGE = ".config/*/User/globalStorage"
# Globs beneath the home directory, for files that `import` does not look for by itself.
_ELSEWHERE = {
    ".claude/plugins/cache/*/*/*/.mcp.json": "Claude Code",
    f"{_STORAGE}/rooveterinaryinc.roo-cline/settings/mcp_settings.json": "Roo Code",
}
_SYSTEM = {
    "/etc/claude-code/managed-mcp.json": "Claude Code",
    "/etc/codex/config.toml": "Codex",
    "/etc/gemini-cli/settings.json": "Gemini CLI",
}
# Hosts with a format of their own, and the word that shows a server in it.
_UNREAD = {
    ".config/goose/config.yaml": "cmd:",
    ".continue/config.yaml": "mcpServers",
}


@dataclass(frozen=True)
class Server:
    host: str
    config: str
    name: str
    project: str | None
    transport: Literal["stdio", "remote"]
    target: str  # the command or the address, without credentials
    status: Literal["unsandboxed", "sandboxed", "disabled"]


@dataclass(frozen=True)
class Problem:
    host: str
    path: str
    problem: str


@dataclass
class Inventory:
    servers: list[Server] = field(default_factory=list)
    unreadable: list[Problem] = field(default_factory=list)
    searched: list[str] = field(default_factory=list)  # the configs that were read
    not_searched: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Finding:
    host: str
    path: Path
    servers: tuple[str, ...]
    problem: str | None = None  # why the file cannot be read


def unsandboxed(home: Path, project: Path | None) -> list[Finding]:
    """For each config, the servers that it starts, or connects to, without sandboxd."""
    found = inventory(home, project)
    names: dict[tuple[str, str], list[str]] = {}
    for one in found.servers:
        if one.status == "unsandboxed":
            names.setdefault((one.host, one.config), []).append(one.name)
    return [
        *(Finding(host, Path(path), tuple(servers)) for (host, path), servers in names.items()),
        *(Finding(one.host, Path(one.path), (), one.problem) for one in found.unreadable),
    ]


def inventory(
    home: Path, project: Path | None, roots: Sequence[Path] = (), depth: int = DEPTH
) -> Inventory:
    found, roots = Inventory(), [home, *roots]
    files = dict.fromkeys(hosts.find(home, None), "") | dict(_elsewhere(home))
    above = (project, *project.parents) if project else ()
    for directory in dict.fromkeys((*above, *_opened(home), *_walk(roots, depth, found))):
        for path in hosts.in_project(directory):
            files.setdefault(path, "")
    unique = {os.path.realpath(path): path for path in reversed(files)}
    # A server that only the current project turns off still starts in every other.
    with chdir("/") if project else nullcontext():
        for path in reversed(unique.values()):
            known = hosts.identify(path, home)[0]
            title = files[path] if known is hosts.OTHER and files[path] else known.title
            _read(path, title, home, found)
    for name, word in _UNREAD.items():
        with suppress(OSError):
            path = home / name
            if path not in files and path.is_file() and word in path.read_text(errors="replace"):
                problem = f"{path}: has servers in a format that sandboxd does not read"
                found.unreadable.append(Problem(hosts.OTHER.title, str(path), problem))
    titles = sorted({*(host.title for host in hosts.HOSTS), *_ELSEWHERE.values()})
    found.not_searched += [
        f"projects that no host lists as opened, if they are outside {', '.join(map(str, roots))}, "
        f"more than {depth} deep, or beneath a hidden directory, a link, another file system or "
        f"{', '.join(sorted(_SKIPPED))}",
        f"hosts other than {', '.join(titles)}",
        "servers that an editor's extension, a host's command line or its vendor's account adds",
        "other users' files, containers and remote workspaces",
    ]
    return found


def _read(path: Path, title: str, home: Path, found: Inventory) -> None:
    try:
        if path.stat().st_size:
            disabled = DisabledServers(file := HostConfig(path, home), home)
            found.servers += [
                _server(title, path, entry, bool(disabled.skip_reason(entry)))
                for entry in file.entries.values()
                if entry.url or entry.table.keys() & {"command", "settings"}
            ]
        found.searched.append(str(path))
    except (ConfigError, OSError) as error:
        found.unreadable.append(Problem(title, str(path), str(error)))


def _server(title: str, path: Path, entry: Entry, is_skipped: bool) -> Server:
    if entry.url:
        # Some services put the key in the path, so only the origin is shown.
        target = re.sub(r"^(\w+://)?(?:[^/?]*@)?([^/?#]*).*", r"\1\2", entry.url, flags=re.S)
    elif "command" not in entry.table:
        target, is_skipped = "(an extension of the host)", entry.table.get("enabled") is False
    else:
        args = entry.table.get("args")
        words = [*map(str, [entry.table["command"], *(args if isinstance(args, list) else ())])]
        target = shlex.join(masking.without_credentials(words, []))
    return Server(
        title,
        str(path),
        entry.name,
        str(entry.project) if entry.project else None,
        "remote" if entry.url else "stdio",
        target,
        "sandboxed" if entry.is_sandboxed else "disabled" if is_skipped else "unsandboxed",
    )


def _elsewhere(home: Path) -> Iterator[tuple[Path, str]]:
    files = [
        (path, title) for glob, title in _ELSEWHERE.items() for path in sorted(home.glob(glob))
    ]
    files += [(Path(path), title) for path, title in _SYSTEM.items()]
    return ((path.absolute(), title) for path, title in files if os.path.isfile(path))


def _opened(home: Path) -> Iterator[Path]:
    """The projects that hosts remember, wherever they are."""
    for name in (".claude.json", ".codex/config.toml"):
        with suppress(ConfigError):
            roots = (
                table_at(read_settings(home / name), ("projects",))
                if os.path.isfile(home / name)
                else {}
            )
            yield from (Path(root) for root in roots if root.startswith("/") and "\0" not in root)
    for editor in _EDITORS:
        for path in (home / ".config" / editor).glob("User/workspaceStorage/*/workspace.json"):
            with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
                if (url := urlsplit(json.loads(path.read_bytes())["folder"])).scheme == "file":
                    yield Path(unquote(url.path))


def _walk(roots: Sequence[Path], depth: int, found: Inventory) -> Iterator[Path]:
    """The directories that may hold a project's config, nearest first."""
    marks = {name.partition("/")[0] for host in hosts.HOSTS for name in host.project_files}
    queue = deque((str(root), 0) for root in roots)
    for _ in range(MAX_DIRECTORIES):
        if not queue:
            return
        directory, level = queue.popleft()
        try:
            device = os.stat(directory).st_dev
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name in marks:
                        yield Path(directory)
                    elif level < depth and _is_searched(entry, device):
                        queue.append((entry.path, level + 1))
        except OSError as error:
            found.not_searched.append(f"{directory}: {error.strerror}")
    if queue:
        problem = f"the search stopped after {MAX_DIRECTORIES:,} directories; lower --depth"
        found.unreadable.append(Problem(hosts.OTHER.title, queue[0][0], problem))


def _is_searched(entry: os.DirEntry[str], device: int) -> bool:
    if entry.name[0] == "." or entry.name in _SKIPPED or not entry.is_dir(follow_symlinks=False):
        return False
    try:
        return entry.stat().st_dev == device
    except OSError:
        return False
