"""Proposes a profile and a `[servers]` table for one launch."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import tokens
from sandboxd.admin.importing.inferred_grants import PathGrants, network_grants
from sandboxd.admin.importing.launch import PROJECT, Inherited, Launch, Prompted, Value
from sandboxd.base.pathnames import is_within, literal
from sandboxd.config.layers import merge
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.config.toml_writer import config_path
from sandboxd.servers.recipes import Recipe, locate

_UNKNOWN = Recipe("", (), server={"lifetime": "connection"})
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


@dataclass
class Proposal:
    profile: dict[str, Any]
    server: dict[str, Any]
    files: dict[Path, str | Prompted] = field(default_factory=dict)  # secret files to write
    notes: list[str] = field(default_factory=list)


def propose(launch: Launch, home: str, secrets: Path) -> Proposal:
    """Builds the proposal. `secrets` is the directory for this server's tokens."""
    image = launch.profile.get("image")
    found, position = locate(tuple(launch.command), image)
    recipe = found or _UNKNOWN
    proposal = Proposal({}, {}, notes=list(launch.notes))
    named = PathGrants(launch, home, proposal.notes)
    # A container sees only what was mounted, so its arguments grant nothing.
    command = list(launch.command) if image else named.of_command(launch.command, position, recipe)
    command += [flag for flag in recipe.flags if flag not in command]
    proposal.server = {"command": command} if command[0] else {"args": command[1:]}
    proposal.server |= {"lifetime": "call", **recipe.server}
    env = _environment(proposal, launch, recipe, None if image else named)
    # A container's named volume is its state directory already.
    needs_home = not found and not launch.state
    if needs_home:
        proposal.server["state"] = True
        if env.get("HOME", home) in (home, "~"):  # which is never granted
            env["HOME"] = STATE_DIRECTORY

    texts = [*command[position + 1 :], *(one for one in env.values() if isinstance(one, str))]
    profile = merge([launch.profile, recipe.profile, named.paths, network_grants(texts)])
    if launch.profile.get("network") == []:
        profile |= {"network": [], "internal_hosts": []}
    if launch.enter_directory and any(is_within(launch.directory, p) for p in named.all()):
        profile["workdir"] = launch.directory
    elif needs_home and not image:  # an image's program expects the image's directory
        profile["workdir"] = STATE_DIRECTORY
    proposal.profile = _as_config(profile, home)

    for name, value in env.items():
        if isinstance(value, str) and not tokens.is_token(name, value):
            proposal.server.setdefault("env", {})[name] = value
        else:
            secret = secret_table(proposal, value, secrets / name, home)
            if name in recipe.tokens and (hosts := proposal.profile.get("network")):
                secret["hosts"] = hosts
            proposal.server.setdefault("secrets", {})[name] = secret
    if launch.project:
        proposal.server["projects"] = [launch.project]
    if launch.package_directory:
        proposal.server["package_directory"] = launch.package_directory
    if any(tokens.within(command)):
        proposal.notes.append("its arguments hold a credential, which stays in the config")
    if needs_home:
        proposal.notes.append(f"what it writes to its home lasts, in a private {STATE_DIRECTORY}")
    if not found:
        proposal.notes.append("sandboxd does not know it; if a call fails, try `profile learn`")
    return proposal


def _environment(
    proposal: Proposal, launch: Launch, recipe: Recipe, named: PathGrants | None
) -> dict[str, Value]:
    env = dict(launch.env)
    for name in [name for name in env if name.lower() in _PROXY_VARIABLES]:
        del env[name]
        proposal.notes.append(f"{name} is left out; the daemon's own proxy carries its traffic")
    variable = recipe.file or ""
    if named:
        named.of_variables([v for k, v in env.items() if isinstance(v, str) and k != variable])
        for path, variables in recipe.if_present.items():
            if found := named.if_present(path):
                env = dict.fromkeys(variables, found) | env
        if isinstance(file := env.get(variable), str):
            env[variable] = named.rewritten_file(file)
    if launch.state:
        proposal.server["state"] = True
    if variable and variable not in env:
        env[variable], proposal.server["state"] = f"{STATE_DIRECTORY}/{recipe.default_file}", True
        proposal.notes.append("it starts with an empty file, in a state directory of its own")
    return env


def secret_table(proposal: Proposal, value: Value, file: Path, home: str) -> dict[str, Any]:
    if isinstance(value, Inherited):
        proposal.notes.append(f"the daemon needs {value.variable} in its environment")
        return {"env": value.variable}
    proposal.files[file] = value
    return {"file": re.sub(f"^{re.escape(home)}/", "~/", str(file))}


def _as_config(profile: dict[str, Any], home: str) -> dict[str, Any]:
    """Writes paths with `~` and `{project}`, and drops duplicates and empty lists."""

    def spell(path: str) -> str:
        if path.startswith(PROJECT):
            return PROJECT + literal(path.removeprefix(PROJECT))
        return config_path(path, home)

    # Beneath a write grant, a read grant would take the writing away.
    written = profile.get("write", []) if "image" not in profile else []
    profile["read"] = [p for p in profile["read"] if not any(is_within(p, w) for w in written)]
    for key in ("read", "write"):
        profile[key] = list(map(spell, profile[key]))
    if "workdir" in profile:
        profile["workdir"] = spell(profile["workdir"])
    return {
        k: list(dict.fromkeys(v)) if isinstance(v, list) else v for k, v in profile.items() if v
    }
