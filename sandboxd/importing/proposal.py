"""The profile and the server table that are proposed for one launch."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sandboxd.importing import tokens
from sandboxd.importing.launch import PROJECT, Asked, Inherited, Launch
from sandboxd.policy.addresses import parse_address
from sandboxd.policy.hosts import LOCALHOST, WEB_PORTS, canonical_host, endpoint
from sandboxd.policy.layers import merge
from sandboxd.policy.paths import literal
from sandboxd.policy.sensitive import credential_store, is_within
from sandboxd.policy.servers import STATE_DIRECTORY
from sandboxd.policy.spelling import config_path

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "postgres": 5432, "postgresql": 5432}
_PORTS |= {"mysql": 3306, "redis": 6379, "mongodb": 27017}
_ENGINES_HOST = ("host.docker.internal", "host.containers.internal")
_SCRIPT = re.compile(r"\.(py|[cm]?js|ts|rb|sh|jar)$")
_PACKAGE_MARKS = ("package.json", "pyproject.toml")


@dataclass
class Proposal:
    profile: dict[str, Any]
    server: dict[str, Any]
    files: dict[Path, str | Asked] = field(default_factory=dict)  # of its secrets
    notes: list[str] = field(default_factory=list)


def propose(launch: Launch, home: str, secrets: Path) -> Proposal:
    """`secrets` is the directory for this server's tokens."""
    image = launch.profile.get("image")
    known, position = _recognise([image] if image else launch.command)
    proposal = Proposal({}, {}, notes=list(launch.notes))
    grants = _Grants(launch, home, proposal.notes)
    command, env = list(launch.command), dict(launch.env)
    state = launch.state
    if not image:
        command = grants.of_command(command, position, known)
    if variable := known.get("file"):
        if variable not in env:
            env[variable], state = f"{STATE_DIRECTORY}/{known['default_file']}", True
            proposal.notes.append("it starts with an empty file, in a state directory of its own")
        elif not image and isinstance(file := env[variable], str):
            env[variable] = grants.rewritten_file(file)
    texts = [value for value in env.values() if isinstance(value, str)]
    if not image:
        grants.of_variables([t for t in texts if t != env.get(known.get("file", ""))], known)
        if browsers := next((p for p in grants.paths["read"] if "ms-playwright" in p), None):
            env.setdefault("PLAYWRIGHT_BROWSERS_PATH", browsers)
    command += [flag for flag in known.get("flags", ()) if flag not in command]

    profile = merge([launch.profile, known.get("profile", {}), grants.paths])
    reached = _reach([*command[position + 1 :], *texts])
    if reached and "*" not in profile.get("network", ()):
        profile.pop("network", None)
    if launch.profile.get("network") == []:
        profile, reached = profile | {"network": []}, {}
    profile = merge([reached, profile])
    if launch.enter_directory and any(is_within(launch.directory, p) for p in grants.all()):
        profile["workdir"] = launch.directory
    proposal.profile = _spelt(profile, home)

    server: dict[str, Any] = {"command": command} if command[0] else {"args": command[1:]}
    server |= {"lifetime": "call" if known else "connection", **known.get("server", {})}
    plain, hidden = {}, {}
    for name, value in env.items():
        if isinstance(value, str) and not tokens.is_token(name, value):
            plain[name] = value
            continue
        if isinstance(value, Inherited):
            source: dict[str, Any] = {"env": value.variable}
            proposal.notes.append(f"the daemon needs {value.variable} in its environment")
        else:
            proposal.files[secrets / name] = value
            source = {"file": re.sub(f"^{re.escape(home)}/", "~/", str(secrets / name))}
        hosts = profile.get("network") if name in known.get("tokens", ()) else None
        hidden[name] = source | ({"hosts": hosts} if hosts else {})
    extras = {"state": state, "env": plain, "secrets": hidden}
    proposal.server = server | {key: value for key, value in extras.items() if value}
    if launch.project:
        proposal.server["projects"] = [launch.project]
    if any(tokens.within(command)):
        proposal.notes.append("its arguments hold a credential, which stays in the config")
    if not known:
        proposal.notes.append("sandboxd does not know it; if a call fails, try `profile learn`")
    return proposal


@cache
def _known() -> dict[str, dict[str, Any]]:
    text = resources.files(__package__).joinpath("known.toml").read_text("utf-8")
    return {name: one for one in tomllib.loads(text).values() for name in one["names"]}


def _recognise(words: list[str]) -> tuple[dict[str, Any], int]:
    """What is known about the server, and the word that names it. Its arguments follow that."""
    for position, word in enumerate(words):
        bare = re.sub(r"(?<=\w)(?:[@:]|[=<>~]=).*", "", word)
        for name, known in _known().items():
            if f"/{bare}".endswith(f"/{name}") or f"/node_modules/{name}/" in word:
                return known, position
    return {}, 0


class _Grants:
    """The host paths that a launch names. They are real ones, or start with {project}."""

    def __init__(self, launch: Launch, home: str, notes: list[str]) -> None:
        self._launch, self._home, self._notes = launch, home, notes
        self.paths: dict[str, list[str]] = {"read": [], "write": []}
        if launch.enter_directory:
            self._add("read", launch.directory)

    def all(self) -> list[str]:
        return [*self.paths["read"], *self.paths["write"]]

    def of_command(self, command: list[str], position: int, known: dict[str, Any]) -> list[str]:
        """The command with its paths made absolute, since a sandbox starts elsewhere."""
        words = []
        for index, word in enumerate(command):
            option, text = word.split("=", 1) if re.match(r"-[\w-]+=", word) else ("", word)
            is_data = index > position and "paths" in known
            if path := self._path(text, surely=is_data, bare=index == 0):
                if is_data:
                    self._add(known["paths"], path, as_named=True)
                elif index or _SCRIPT.search(path):  # a program's runtime needs no grant
                    self._add("read", self._with_its_package(path))
                word = f"{option}={path}" if option else path
            words.append(word)
        if "fallback" in known and not self.paths[known["paths"]]:
            self._add(known["paths"], self._launch.project or known["fallback"])
        return words

    def of_variables(self, values: list[str], known: dict[str, Any]) -> None:
        for value in (*values, *known.get("if_present", ())):
            if value.startswith(("/", "~/", PROJECT)) and (path := self._path(value)):
                self._add("read", path)

    def rewritten_file(self, text: str) -> str:
        """It may be replaced, or not exist yet, so its directory is granted where that is fair."""
        path = self._launch.absolute(text, self._home)
        directory = os.path.dirname(path)
        self._add("write", path if is_within(self._home, directory) else directory)
        return path

    def _path(self, text: str, *, surely: bool = False, bare: bool = False) -> str | None:
        if not text or text.startswith("-") or (bare and "/" not in text):
            return None
        path = self._launch.absolute(text, self._home)
        spelt = re.match(rf"\.\.?(/|$)|{re.escape(PROJECT)}", text)
        if path.startswith(PROJECT):
            return path if spelt or (_SCRIPT.search(text) and "@" not in text) else None
        if (surely or re.search("[/.~]", text)) and os.path.exists(path):
            return path
        if surely and text.startswith(("/", "~")):
            self._notes.append(f"{path} does not exist, so it is not granted")
        return None

    def _with_its_package(self, path: str) -> str:
        if not _SCRIPT.search(path):
            return path
        if "/node_modules/" in path:
            return path[: path.index("/node_modules/")] + "/node_modules"
        if path.startswith(PROJECT):
            return PROJECT
        near = [d for d in Path(path).parents[:3] if not is_within(self._home, str(d))]
        marked = (d for d in near if any(os.path.exists(d / mark) for mark in _PACKAGE_MARKS))
        return str(next(marked, near[0] if near and len(near[0].parts) > 2 else path))

    def _add(self, access: str, path: str, as_named: bool = False) -> None:
        """`as_named` is for a server whose arguments are the very directories that it is for."""
        real = path if path.startswith(PROJECT) else os.path.realpath(path)
        if credential_store(real, self._home):
            self._notes.append(f"{path} holds credentials, so it is not granted")
        elif is_within(self._home, real) and not as_named:
            self._notes.append(f"{path} covers your whole home directory, so it is not granted")
        elif not any(is_within(real, own) for own in ("/usr", "/dev", "/proc")) or as_named:
            self.paths[access].append(path)


def _reach(texts: list[str]) -> dict[str, Any]:
    """The network keys for the addresses in some arguments and variables."""
    return merge(_keys(*found) for text in texts for found in _endpoints(text))


def _endpoints(text: str) -> Iterator[tuple[str, int]]:
    for url in re.findall(r"""\b[a-z][a-z0-9+]{1,20}://[^\s"',]+""", text):
        with suppress(ValueError):
            parts = urlsplit(url)
            if port := parts.port or _PORTS.get(parts.scheme.partition("+")[0]):
                yield canonical_host(parts.hostname or ""), port


def _keys(host: str, port: int) -> dict[str, Any]:
    is_local = host == LOCALHOST or parse_address(host) is not None or host in _ENGINES_HOST
    keys: dict[str, Any] = {
        "network": [endpoint(host, port if is_local or port not in WEB_PORTS else None)]
    }
    if host in _ENGINES_HOST:
        keys["resolve"] = {host: "127.0.0.1"}
    elif port not in WEB_PORTS and not is_local:
        keys["internal_hosts"] = [host]  # a database is rarely at a public address
    return keys


def _spelt(profile: dict[str, Any], home: str) -> dict[str, Any]:
    """In the config's own words, without repeats and empty lists."""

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
