"""The MCP hosts whose configs can be imported, and where they keep them."""

import os
from dataclasses import dataclass
from pathlib import Path

_BRACED = r"\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}"
_EDITOR = r"\$\{(?P<name>[^}]+)\}"


@dataclass(frozen=True)
class Host:
    title: str
    client: str  # its name under [clients]
    user_files: tuple[str, ...]  # beneath the home directory
    project_files: tuple[str, ...] = ()
    variable: str | None = None  # a regular expression for its variables, if it expands any
    project_variable: str | None = None  # for `--project`, where the shim cannot tell by itself


CLAUDE_CODE = Host("Claude Code", "claude-code", (".claude.json",), (".mcp.json",), _BRACED)
VS_CODE = Host(
    "VS Code",
    "vscode",
    tuple(
        f".config/{flavour}/User/{name}"
        for flavour in ("Code", "Code - Insiders", "VSCodium")
        for name in ("mcp.json", "settings.json")
    ),
    (".vscode/mcp.json",),
    _EDITOR,
    "${workspaceFolder}",
)
CODEX = Host("Codex", "codex", (".codex/config.toml",), (".codex/config.toml",))
HOSTS = (
    Host("Claude Desktop", "claude-desktop", (".config/Claude/claude_desktop_config.json",)),
    CLAUDE_CODE,
    Host(
        "Cursor",
        "cursor",
        (".cursor/mcp.json",),
        (".cursor/mcp.json",),
        _EDITOR,
        "${workspaceFolder}",
    ),
    VS_CODE,
    CODEX,
    Host(
        "Gemini CLI",
        "gemini",
        (".gemini/settings.json",),
        (".gemini/settings.json",),
        _BRACED + r"|\$(?P<bare>[A-Za-z_]\w*)",
    ),
)
# For a file at an unknown location. It accepts both syntaxes for a variable.
OTHER = Host("MCP host", "host", (), (), r"\$\{(?P<name>[^}]+?)(?::-(?P<default>[^}]*))?\}")


def identify(path: Path, home: Path) -> tuple[Host, Path | None]:
    """The host that reads a file, and the project that the file belongs to, if any."""
    for host in HOSTS:
        for name in (*host.project_files, *host.user_files):
            if str(path).endswith(f"/{name}"):
                root = Path(str(path).removesuffix(name)).resolve()
                is_project = name in host.project_files and not home.is_relative_to(root)
                return host, root if is_project else None
    if path.name == "claude_desktop_config.json":
        return HOSTS[0], None
    return CODEX if path.suffix.lower() == ".toml" else OTHER, None


def find(home: Path, project: Path | None) -> list[Path]:
    """The configs that exist in the usual places."""
    paths = [home / name for host in HOSTS for name in host.user_files]
    if project:
        paths += [project / name for host in HOSTS for name in host.project_files]
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]
