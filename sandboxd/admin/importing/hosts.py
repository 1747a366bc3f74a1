"""The MCP hosts whose configs can be imported, and where they keep them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_BRACED = r"\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}"
_SHELL = _BRACED + r"|\$(?P<bare>[A-Za-z_]\w*)"
_EDITOR = r"\$\{(?P<name>[^}]+)\}"
# The variables that move a host's files, each with its default beneath the home directory.
_MOVED_BY = {
    "CLAUDE_CONFIG_DIR": "",
    "CLINE_DIR": ".cline",
    "CLINE_MCP_SETTINGS_PATH": ".cline/data/settings/cline_mcp_settings.json",
    "CODEX_HOME": ".codex",
    "COPILOT_HOME": ".copilot",
    "GEMINI_CLI_HOME": "",
    "OPENCODE_CONFIG": ".config/opencode/opencode.json",
    "XDG_CONFIG_HOME": ".config",
}
_VS_CODES = ("Code", "Code - Insiders", "Code - Exploration", "Code - OSS", "VSCodium")
_FLATPAKS = {
    "com.visualstudio.code": "Code",
    "com.visualstudio.code-oss": "Code - OSS",
    "com.vscodium.codium": "VSCodium",
}
VS_CODE_USERS = (
    *(f"$XDG_CONFIG_HOME/{name}/User" for name in _VS_CODES),
    *(f".var/app/{app}/config/{name}/User" for app, name in _FLATPAKS.items()),
    *(f".{name}/data/User" for name in ("vscode-server", "vscode-server-insiders")),
    *(f".{name}/data/User" for name in ("vscodium-server", "vscode-remote", "openvscode-server")),
    ".local/share/code-server/User",
)
GEMINI_EXTENSION = "gemini-extension.json"


@dataclass(frozen=True)
class Host:
    title: str
    client: str  # its name under [clients]
    user_files: tuple[str, ...]  # as for `expand`
    project_files: tuple[str, ...] = ()
    variable: str | None = None  # a regular expression for its variables, if it expands any
    project_variable: str | None = None  # for `--project`, where the shim cannot tell by itself

    @property
    def reference(self) -> str | None:
        """How an entry's `env` refers to a variable of the host's, whose name replaces `%s`."""
        forms = ("${env:%s}", "${%s}", "{env:%s}") if self.variable else ()
        return next((one for one in forms if re.fullmatch(str(self.variable), one % "A")), None)


CLAUDE_DESKTOP = Host(
    "Claude Desktop", "claude-desktop", ("$XDG_CONFIG_HOME/Claude/claude_desktop_config.json",)
)
CLAUDE_CODE = Host(
    "Claude Code", "claude-code", ("$CLAUDE_CONFIG_DIR/.claude.json",), (".mcp.json",), _BRACED
)
CURSOR = Host(
    "Cursor", "cursor", (".cursor/mcp.json",), (".cursor/mcp.json",), _EDITOR, "${workspaceFolder}"
)
VS_CODE = Host(
    "VS Code",
    "vscode",
    tuple(
        f"{user}/{profile}/{name}"
        for user in VS_CODE_USERS
        for profile in (".", "profiles/*", "../Machine")
        for name in ("mcp.json", "settings.json")
    ),
    (".vscode/mcp.json",),
    _EDITOR,
    "${workspaceFolder}",
)
CODEX = Host("Codex", "codex", ("$CODEX_HOME/config.toml",), (".codex/config.toml",))
GEMINI = Host(
    "Gemini CLI",
    "gemini",
    (
        "$GEMINI_CLI_HOME/.gemini/settings.json",
        f"$GEMINI_CLI_HOME/.gemini/extensions/*/{GEMINI_EXTENSION}",
    ),
    (".gemini/settings.json",),
    r"\$\{(?P<name>[A-Za-z_]\w*|/)(?::-(?P<default>[^}]*))?\}|\$(?P<bare>[A-Za-z_]\w*)",
)
WINDSURF = Host(
    "Windsurf",
    "windsurf",
    tuple(f".codeium/{edition}/mcp_config.json" for edition in ("windsurf", "windsurf-next", ".")),
    variable=_EDITOR,
)
ZED = Host(
    "Zed",
    "zed",
    ("$XDG_CONFIG_HOME/zed/settings.json", ".var/app/dev.zed.Zed/config/zed/settings.json"),
    (".zed/settings.json",),
)
CLINE = Host(
    "Cline",
    "cline",
    (
        "$CLINE_MCP_SETTINGS_PATH",
        "$CLINE_DIR/data/settings/cline_mcp_settings.json",
        *(
            f"{user}/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"
            for user in (
                *VS_CODE_USERS,
                *(f"$XDG_CONFIG_HOME/{editor}/User" for editor in ("Cursor", "Windsurf")),
            )
        ),
    ),
    variable=r"\$\{(?P<name>env:[^}]+)\}",
)
_OPENCODE_FILES = ("opencode.json", "opencode.jsonc")
OPENCODE = Host(
    "OpenCode",
    "opencode",
    (
        *(f"$XDG_CONFIG_HOME/opencode/{name}" for name in (*_OPENCODE_FILES, "config.json")),
        "$OPENCODE_CONFIG",
    ),
    (*(f".opencode/{name}" for name in _OPENCODE_FILES), *_OPENCODE_FILES),
    r"\{(?P<name>(?:env|file):[^}]+)\}",
)
COPILOT = Host(
    "Copilot CLI", "copilot", ("$COPILOT_HOME/mcp-config.json",), (".github/mcp.json",), _SHELL
)
HOSTS = (
    *(CLAUDE_DESKTOP, CLAUDE_CODE, CURSOR, VS_CODE, CODEX, GEMINI),
    *(WINDSURF, ZED, CLINE, OPENCODE, COPILOT),
)
# For a file at an unknown location. It accepts both syntaxes for a variable.
OTHER = Host("MCP host", "host", (), (), r"\$\{(?P<name>[^}]+?)(?::-(?P<default>[^}]*))?\}")
_KNOWN_BY_NAME = {
    "claude_desktop_config.json": CLAUDE_DESKTOP,
    "cline_mcp_settings.json": CLINE,
    "mcp-config.json": COPILOT,
    "mcp_config.json": WINDSURF,
    GEMINI_EXTENSION: GEMINI,
}


def moved(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.abspath(os.path.expanduser(value))) if value else None


def expand(pattern: str, home: Path) -> list[Path]:
    """The paths that a pattern means. It starts at the home directory or with a `$VARIABLE`.

    Only a pattern with `*` depends on what exists.
    """
    roots, rest = [home], pattern
    if pattern.startswith("$"):
        variable, _, rest = pattern[1:].partition("/")
        usual = home / _MOVED_BY[variable]
        roots = [moved(variable) or usual]
        # A host that the desktop starts does not see what a shell's profile sets.
        roots += [usual] if variable == "XDG_CONFIG_HOME" else []
    found = (sorted(root.glob(rest)) if "*" in rest else [root / rest] for root in roots)
    return list(dict.fromkeys(Path(os.path.normpath(one)) for some in found for one in some))


def user_files(host: Host, home: Path) -> Iterator[Path]:
    for pattern in host.user_files:
        yield from expand(pattern, home)


def identify(path: Path, home: Path) -> tuple[Host, Path | None]:
    """The host that reads a file, and the project that the file belongs to, if any."""
    for host in HOSTS:
        if path in user_files(host, home):
            return host, None
    for host in HOSTS:  # a project's, or one in another home directory
        for name in (*host.project_files, *map(_by_default, host.user_files)):
            if path.match(name):
                root = Path(str(path).removesuffix(name)).resolve()
                is_project = name in host.project_files and not home.is_relative_to(root)
                return host, root if is_project else None
    return _KNOWN_BY_NAME.get(path.name, CODEX if path.suffix.lower() == ".toml" else OTHER), None


def current_project() -> Path | None:
    """The working directory, unless it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def in_project(project: Path) -> list[Path]:
    paths = (project / name for host in HOSTS for name in host.project_files)
    return list(filter(os.path.isfile, paths))


def find(home: Path, project: Path | None) -> list[Path]:
    """The configs that exist in the usual places. A file that has two paths counts once."""
    paths = [path for host in HOSTS for path in user_files(host, home)]
    paths += in_project(project) if project else []
    found: dict[str, Path] = {}
    for path in filter(os.path.isfile, paths):
        found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _by_default(pattern: str) -> str:
    first, _, rest = pattern.partition("/")
    start = _MOVED_BY[first[1:]] if first.startswith("$") else first
    return os.path.normpath(os.path.join(start, rest))
