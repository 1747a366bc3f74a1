"""Proposes a profile and a `[servers]` table for one launch."""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import tokens
from sandboxd.admin.importing.inferred_grants import (
    PathGrants,
    address_grants,
    hosted_at,
    network_grants,
)
from sandboxd.admin.importing.launch import PROJECT, Inherited, Launch, Prompted, Value
from sandboxd.base.pathnames import is_within, literal
from sandboxd.config.layers import merge
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.config.toml_writer import config_path
from sandboxd.policy.secrets import Secret
from sandboxd.servers.packages.registries import SETTING
from sandboxd.servers.recipe_files import Recipe
from sandboxd.servers.recipes import locate

_UNKNOWN = Recipe(
    names=[""], profile={"ask_network": True}, server={"lifetime": "connection", "ask_paths": True}
)
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


@dataclass
class Proposal:
    profile: dict[str, Any]
    server: dict[str, Any]
    files: dict[Path, str | Prompted] = field(default_factory=dict)  # secret files to write
    notes: list[str] = field(default_factory=list)
    create: list[str] = field(default_factory=list)  # these two as in PathGrants
    questions: dict[str, str] = field(default_factory=dict)


def propose(launch: Launch, home: str, secrets: Path, recipes: Mapping[str, Recipe]) -> Proposal:
    """Builds the proposal. `secrets` is the directory for this server's tokens."""
    image = launch.profile.get("image")
    found, position = locate(recipes, launch.command, image)
    recipe = found or _UNKNOWN
    proposal = Proposal({}, {}, notes=list(launch.notes))
    named = PathGrants(launch, home, proposal.notes)
    # A container sees only what was mounted, so its arguments grant nothing.
    command = list(launch.command) if image else named.of_command(launch.command, position, recipe)
    command += [flag for flag in recipe.flags if flag not in command]
    withheld: dict[str, str] = {}
    command = _with_placeholders(command, withheld, launch.env)
    proposal.server = {"command": command} if command[0] else {"args": command[1:]}
    labelled = {name: {"labels": {"read_only": True}} for name in recipe.read_only}
    proposal.server |= {"lifetime": "call"} | ({"tools": labelled} if labelled else {})
    proposal.server = merge([proposal.server, deepcopy(recipe.server)])
    if image:
        proposal.server.pop("ask_paths", None)
    env = _environment(proposal, launch, recipe, None if image else named)
    # A container's named volume is its state directory already.
    needs_home = (not found or bool(recipe.server.get("state"))) and not launch.state
    if needs_home:
        proposal.server["state"] = True
        if env.get("HOME", home) in (home, "~"):  # which is never granted
            env.pop("HOME", None)
            env |= {} if proposal.server.get("ask_paths") else {"HOME": STATE_DIRECTORY}

    texts = [*command[position + 1 :], *(one for one in env.values() if isinstance(one, str))]
    settings = dict(pairwise(command)) | {k: v for k, v in env.items() if isinstance(v, str)}
    settings |= dict(word.split("=", 1) for word in command if re.match(r"--[\w-]+=", word))
    hosted = hosted_at(settings, recipe)
    profile = merge(
        [
            launch.profile,
            recipe.profile | hosted,
            named.paths,
            network_grants(texts),
            address_grants(settings),
        ]
    )
    if launch.profile.get("network") == []:
        profile |= {"network": [], "internal_hosts": [], "ask_network": False}
    if launch.enter_directory and any(is_within(launch.directory, p) for p in named.all()):
        profile["workdir"] = launch.directory
    proposal.profile = _as_config(profile, home)

    proposal.create, proposal.questions = named.create, named.questions
    # Not every host in `network`: a URL in another variable may be any service's.
    hosts = (recipe.profile | hosted).get("network") if profile.get("network") else None
    for name, value in _without_inner_tokens(env, withheld).items():
        if _is_secret(name, value, recipe, withheld):
            table = secret_table(proposal, value, secrets / name, home)
            if keys := _swap_keys(name, value, recipe, hosts, withheld):
                table |= keys
            else:
                note = f"it gets the real {name}, which cannot be swapped in transit"
                proposal.notes.append(note)
            proposal.server.setdefault("secrets", {})[name] = table
        else:
            proposal.server.setdefault("env", {})[name] = value
    if launch.project:
        proposal.server["projects"] = [launch.project]
    if launch.package_directory:
        proposal.server["package_directory"] = launch.package_directory
    if any(tokens.within(command)):
        proposal.notes.append("its arguments hold a credential, which stays in the config")
    if needs_home:
        proposal.notes.append("what it writes to its home lasts, in a directory of its own")
    if not found:
        proposal.notes.append("sandboxd does not know it, and asks before it gets a host or a path")
    proposal.notes += [
        f"it needs a yes to write in {path}: {why}" for path, why in named.questions.items()
    ]
    return proposal


def _without_inner_tokens(env: dict[str, Value], withheld: dict[str, str]) -> dict[str, Value]:
    """Each token within a value, such as a JSON header, becomes a variable of its own."""
    env = dict(env)
    for name, value in env.items():
        if (
            isinstance(value, str)
            and not tokens.can_be_withheld(name, value)
            and not SETTING.fullmatch(name)
        ):
            (env[name],) = _with_placeholders([value], withheld, env)
    return env | withheld


def _is_secret(name: str, value: Value, recipe: Recipe, withheld: Collection[str]) -> bool:
    if not isinstance(value, str) or name in withheld:
        return True
    if "sandboxd_" in value and not any(tokens.within([value])):  # only placeholders are left
        return False
    return name in (*recipe.tokens, *recipe.real_tokens) or tokens.is_token(name, value)


def _swap_keys(
    name: str, value: Value, recipe: Recipe, hosts: list[str] | None, withheld: Collection[str]
) -> dict[str, Any]:
    """The keys that have a secret swapped for its placeholder in transit, if it can be."""
    text = value if isinstance(value, str) else None
    prefix = {"prefix": start} if (start := tokens.prefix_of(text or "")) else {}
    if name in recipe.tokens and hosts:
        return {"hosts": hosts, "ask": True} | prefix
    is_sent = SETTING.fullmatch(name) or tokens.can_be_withheld(name, text)
    if name in withheld or (is_sent and name not in recipe.real_tokens):
        return {"ask": True} | prefix
    return {}


def _with_placeholders(
    words: list[str], withheld: dict[str, str], taken: Collection[str]
) -> list[str]:
    """Moves the tokens among the words to `withheld`, each under the name of a new secret."""
    for label, value in list(tokens.named_within(words)):
        if tokens.can_be_withheld(label, value) and any(value in word for word in words):
            name = re.sub(r"\W+|^(?=\d)", "_", label.strip("-").upper())
            while name in taken or withheld.setdefault(name, value) != value:
                name += "_"
            placeholder = Secret(name, "file", (), prefix=tokens.prefix_of(value)).placeholder
            whole = rf"(?<![\w-]){re.escape(value)}(?![\w-])"
            words = [re.sub(whole, placeholder, word) for word in words]
    return words


def _environment(
    proposal: Proposal, launch: Launch, recipe: Recipe, named: PathGrants | None
) -> dict[str, Value]:
    env = dict(launch.env)
    for name in [name for name in env if name.lower() in _PROXY_VARIABLES]:
        del env[name]
        proposal.notes.append(f"{name} is left out; the daemon's own proxy carries its traffic")
    variable = recipe.file or ""
    if named:
        for name, value in env.items():
            if isinstance(value, str) and name != variable:
                env[name] = named.of_variable(name, value)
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
        proposal.notes.append(f"{value.variable} comes from the host's environment or the daemon's")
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
    if "image" not in profile:  # so that a `write` that the user adds around one of these holds
        profile["also_read"] = profile.pop("read")
    if "workdir" in profile:
        profile["workdir"] = spell(profile["workdir"])
    return {
        k: list(dict.fromkeys(v)) if isinstance(v, list) else v for k, v in profile.items() if v
    }
