"""Infers path and network grants from a server's command line and variables."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sandboxd.admin.importing.launch import PROJECT, Launch
from sandboxd.base.pathnames import is_within
from sandboxd.config.layers import merge
from sandboxd.parsing.addresses import parse_address
from sandboxd.parsing.hostnames import LOCALHOST, WEB_PORTS, canonical_hostname, endpoint
from sandboxd.policy.sensitive_paths import credential_store
from sandboxd.servers.recipes import Recipe

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "postgres": 5432, "postgresql": 5432}
_PORTS |= {"mysql": 3306, "redis": 6379, "mongodb": 27017}
_ENGINE_HOSTNAMES = ("host.docker.internal", "host.containers.internal")
_SCRIPT = re.compile(r"\.(py|[cm]?js|ts|rb|sh|jar)$")
_PACKAGE_FILES = ("package.json", "pyproject.toml")


class PathGrants:
    """Collects grants for the paths in a launch. Each is absolute or starts with {project}."""

    def __init__(self, launch: Launch, home: str, notes: list[str]) -> None:
        self._launch, self._home, self._notes = launch, home, notes
        self.paths: dict[str, list[str]] = {"read": [], "write": []}
        if launch.enter_directory:
            self._add("read", launch.directory)

    def all(self) -> list[str]:
        return [*self.paths["read"], *self.paths["write"]]

    def of_command(self, command: list[str], position: int, recipe: Recipe) -> list[str]:
        """Grants the command's paths, and returns it with them made absolute."""
        words = []
        for index, word in enumerate(command):
            option, text = word.split("=", 1) if re.match(r"-[\w-]+=", word) else ("", word)
            is_data = index > position and bool(recipe.paths)
            if path := self._path(text, surely=is_data, bare=index == 0):
                if is_data:
                    self._add(recipe.paths, path, as_named=True)
                elif index or _SCRIPT.search(path):  # a program's runtime needs no grant
                    self._add("read", self._with_its_package(path))
                word = f"{option}={path}" if option else path
            words.append(word)
        if recipe.fallback and not self.paths[recipe.paths]:
            self._add(recipe.paths, self._launch.project or recipe.fallback)
        return words

    def of_variables(self, values: list[str]) -> None:
        for value in values:
            if value.startswith(("/", "~/", PROJECT)):
                self.if_present(value)

    def if_present(self, text: str) -> str | None:
        if path := self._path(text):
            self._add("read", path)
        return path

    def rewritten_file(self, text: str) -> str:
        """Grants a file that may be replaced or created: by its directory, unless that is home."""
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
        if "/node_modules/" in path:
            return path[: path.index("/node_modules/")] + "/node_modules"
        if not _SCRIPT.search(path):
            return path
        if path.startswith(PROJECT):
            return PROJECT
        near = [d for d in Path(path).parents[:3] if not is_within(self._home, str(d))]
        marked = (d for d in near if any(os.path.exists(d / mark) for mark in _PACKAGE_FILES))
        return str(next(marked, near[0] if near and len(near[0].parts) > 2 else path))

    def _add(self, access: str, path: str, as_named: bool = False) -> None:
        """Grants a path unless it is too broad. `as_named`: it is what the server serves."""
        real = path if path.startswith(PROJECT) else os.path.realpath(path)
        if credential_store(real, self._home):
            self._notes.append(f"{path} holds credentials, so it is not granted")
        elif is_within(self._home, real) and not as_named:
            self._notes.append(f"{path} covers your whole home directory, so it is not granted")
        elif not any(is_within(real, own) for own in ("/usr", "/dev", "/proc")) or as_named:
            self.paths[access].append(path)


def network_grants(texts: list[str]) -> dict[str, Any]:
    """The profile's network keys for the URLs in some arguments and variables."""
    return merge(_keys(*found) for text in texts for found in _endpoints(text))


def _endpoints(text: str) -> Iterator[tuple[str, int]]:
    for url in re.findall(r"""\b[a-z][a-z0-9+]{1,20}://[^\s"',]+""", text):
        with suppress(ValueError):
            parts = urlsplit(url)
            if port := parts.port or _PORTS.get(parts.scheme.partition("+")[0]):
                yield canonical_hostname(parts.hostname or ""), port


def _keys(hostname: str, port: int) -> dict[str, Any]:
    is_local = (
        hostname == LOCALHOST
        or parse_address(hostname) is not None
        or hostname in _ENGINE_HOSTNAMES
    )
    keys: dict[str, Any] = {
        "network": [endpoint(hostname, port if is_local or port not in WEB_PORTS else None)]
    }
    if hostname in _ENGINE_HOSTNAMES:
        keys["resolve"] = {hostname: "127.0.0.1"}
    elif port not in WEB_PORTS and not is_local:
        keys["internal_hosts"] = [hostname]  # a database is rarely at a public address
    return keys
