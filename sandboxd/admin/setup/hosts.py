"""Finds the MCP hosts on this machine, and knows what each needs for a shell that works."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import hosts as known
from sandboxd.admin.setup.edits import Edit
from sandboxd.base import caller_environment

# Longer than a call's time limit and a question together, so that sandboxd is the one to stop it.
_CALL_SECONDS = 3600
_OFTEN_SET_LATER = ("SSH_AUTH_SOCK", "VIRTUAL_ENV", "CONDA_PREFIX", "XDG_RUNTIME_DIR")


@dataclass(frozen=True)
class Installed:
    host: known.Host
    config: Path
    section: str = "mcpServers"
    entry: Mapping[str, Any] = field(default_factory=dict)  # its keys besides the command
    shell_off: Edit | None = None  # turns off its own shell
    advice: str = ""  # what the user has to do in the host itself
    has_project: bool = True


def find(home: Path) -> list[Installed]:
    """Those that have their program on PATH, or have been started before."""
    found = []
    for installed, program, directory in _candidates(home):
        if installed.config.exists() or directory.is_dir() or (program and shutil.which(program)):
            found.append(installed)
    return found


def _candidates(home: Path) -> Iterator[tuple[Installed, str, Path]]:
    moved = known.moved("CLAUDE_CONFIG_DIR")
    own = moved or home / ".claude"
    off = Edit(path=own / "settings.json", key=("permissions", "deny"), value="Bash", is_item=True)
    entry: dict[str, Any] = {"alwaysLoad": True}  # or the model would have to search for the tools
    config = (moved or home) / ".claude.json"
    yield Installed(known.CLAUDE_CODE, config, entry=entry, shell_off=off), "claude", own

    own = known.moved("CODEX_HOME") or home / ".codex"
    entry = {
        "required": True,  # or Codex begins without the tools after a second
        "tool_timeout_sec": _CALL_SECONDS,
        # Codex passes on few variables by itself.
        "env_vars": sorted({*caller_environment.to_send(os.environ), *_OFTEN_SET_LATER}),
        # As its own shell needs no approval in its sandbox. Under "never" they could not run.
        "tools": {
            name: {"approval_mode": "approve"} for name in ("run_shell", "run_python", "write_job")
        },
    }
    off = Edit(path=own / "config.toml", key=("features", "shell_tool"), value=False)
    yield Installed(known.CODEX, off.path, "mcp_servers", entry, off), "codex", own

    own = (known.moved("GEMINI_CLI_HOME") or home) / ".gemini"
    config, entry = own / "settings.json", {"timeout": _CALL_SECONDS * 1000}
    off = Edit(path=config, key=("tools", "exclude"), value="run_shell_command", is_item=True)
    yield Installed(known.GEMINI, config, entry=entry, shell_off=off), "gemini", own

    own = known.expand("$XDG_CONFIG_HOME/opencode", home)[0]
    config = next(
        filter(Path.exists, known.user_files(known.OPENCODE, home)), own / "opencode.json"
    )
    off = Edit(path=config, key=("permission", "bash"), value="deny")
    entry = {"timeout": _CALL_SECONDS * 1000}
    yield Installed(known.OPENCODE, config, "mcp", entry, off), "opencode", own

    advice = "sandboxd cannot turn off its own shell; start it with `--deny-tool shell`"
    (config,) = known.user_files(known.COPILOT, home)
    entry = {"type": "local", "tools": ["*"], "timeout": _CALL_SECONDS * 1000}
    yield Installed(known.COPILOT, config, entry=entry, advice=advice), "copilot", config.parent

    advice = "sandboxd cannot turn off its own terminal tool; do that in its agent settings"
    config = home / ".cursor/mcp.json"
    yield Installed(known.CURSOR, config, advice=advice), "cursor", config.parent
    for config in known.user_files(known.VS_CODE, home):
        # A profile without a file of its own may be using the default profile's.
        if config.name == "mcp.json" and (config.parent.name == "User" or config.exists()):
            editor = Installed(known.VS_CODE, config, "servers", {"type": "stdio"}, advice=advice)
            yield editor, "", config.parent
    for config in known.user_files(known.ZED, home):
        yield Installed(known.ZED, config, "context_servers", advice=advice), "", config.parent

    # These do not start a server in the project's directory.
    for host, entry in ((known.WINDSURF, {}), (known.CLINE, {"timeout": _CALL_SECONDS})):
        for config in dict.fromkeys(known.user_files(host, home)):
            if config.exists() or config.parent not in (home, home / ".codeium"):
                editor = Installed(host, config, entry=entry, advice=advice, has_project=False)
                yield editor, "", config.parent
    for config in known.user_files(known.CLAUDE_DESKTOP, home):
        yield Installed(known.CLAUDE_DESKTOP, config, has_project=False), "", config.parent
