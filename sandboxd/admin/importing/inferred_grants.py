"""Infers path and network grants from a server's command line and variables."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sandboxd.admin.importing.launch import PROJECT, Launch
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.config.layers import merge
from sandboxd.parsing.addresses import parse_address
from sandboxd.parsing.hostnames import LOCALHOST, WEB_PORTS, canonical_hostname, endpoint
from sandboxd.policy.sensitive_paths import credential_store
from sandboxd.sandbox.mounts.named import is_database
from sandboxd.servers.packages.command_line import recognise
from sandboxd.servers.recipe_files import Recipe

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "postgres": 5432, "postgresql": 5432}
_PORTS |= {"mysql": 3306, "redis": 6379, "mongodb": 27017}
_ENGINE_HOSTNAMES = ("host.docker.internal", "host.containers.internal")
_SCRIPT = re.compile(r"\.(py|[cm]?js|ts|rb|sh|jar)$")
_SETTINGS = re.compile(
    r"conf|setting|cert|credential|key|token|secret|schema|spec|template|rules|executable|binary"
    r"|\.(ya?ml|toml|ini|env|pem|crt)$|(^|[_-])(ca|bin|home)($|[_-])|^(python|node_)path$",
    re.IGNORECASE,
)
_DATABASE = re.compile(r"(^|[_-])(db|database|sqlite|duckdb)($|[_-])", re.IGNORECASE)
_DATABASE_URL = re.compile(r"(?:sqlite3?|duckdb)(?:\+\w+)?:///?(?=[/~.])|file:(?://)?(?=/)")
_READ_ONLY = re.compile(r"--read-?only(=(true|1))?", re.IGNORECASE)
_PACKAGE_FILES = ("package.json", "pyproject.toml")


class PathGrants:
    """Collects grants for the paths in a launch. Each is absolute or starts with {project}."""

    def __init__(self, launch: Launch, home: str, notes: list[str]) -> None:
        self._launch, self._home, self._notes = launch, home, notes
        self.paths: dict[str, list[str]] = {"read": [], "write": []}
        self.create: list[str] = []  # missing files, and directories with a slash at their end
        self.questions: dict[str, str] = {}  # write grants that need a yes, each with its reason
        self._only_reads = any(map(_READ_ONLY.fullmatch, launch.command))
        if launch.enter_directory:
            self._add("read", launch.directory)

    def all(self) -> list[str]:
        return [*self.paths["read"], *self.paths["write"]]

    def of_command(self, command: list[str], position: int, recipe: Recipe) -> list[str]:
        """Grants the command's paths, and returns it with them made absolute."""
        words, arguments_at = [], _first_argument(command)
        has_data = any(not word.startswith("-") for word in command[position + 1 :])
        for index, word in enumerate(command):
            option, text = word.split("=", 1) if re.match(r"-[\w-]+=", word) else ("", word)
            is_data = index > position and bool(recipe.paths)
            name = option or (command[index - 1] if command[index - 1].startswith("-") else "")
            if not recipe.paths and index >= arguments_at and (path := self._data(name, text)):
                word = f"{option}={path}" if option else path
            elif path := self._path(text, surely=is_data, bare=index == 0):
                if is_data and recipe.paths:
                    self._add(recipe.paths, path, as_named=True)
                elif index or _SCRIPT.search(path):  # a program's runtime needs no grant
                    self._add("read", self._with_its_package(path))
                word = f"{option}={path}" if option else path
            words.append(word)
        if recipe.paths and recipe.fallback and not has_data:
            path = recipe.fallback.replace(PROJECT, self._launch.project or PROJECT)
            self._add(recipe.paths, self._launch.absolute(path, self._home))
        return words

    def of_variable(self, name: str, value: str) -> str:
        """Grants the path that it names, if any, and returns it with that made absolute."""
        if name == "HOME" or not (
            value.startswith(("/", "~/", "./", PROJECT)) or _DATABASE_URL.match(value)
        ):
            return value
        if not (spelt := self._data(name, value)):
            self.if_present(value)
        return spelt or value

    def _data(self, name: str, text: str) -> str | None:
        """Grants what the server was pointed at, unless it is code or settings."""
        start = found[0] if (found := _DATABASE_URL.match(text)) else ""
        text = text.removeprefix(start)
        is_spelt = text.startswith(("/", "~", "./", "../", PROJECT)) or is_database(text)
        if self._only_reads or _SCRIPT.search(text) or _SETTINGS.search(name) or ":" in text:
            return None
        if not (path := self._path(text)) and is_spelt and not text.startswith("-"):
            path = self._launch.absolute(text, self._home)
        if not path or _SETTINGS.search(os.path.splitext(path)[1]) or is_within(path, "/usr"):
            return None
        exists, directory = os.path.exists(path), os.path.dirname(path)
        is_file = os.path.isfile(path) or (
            not exists and bool(os.path.splitext(path)[1] or _DATABASE.search(name))
        )
        if exists and is_file and os.access(path, os.X_OK):
            return None
        nearest = next(filter(os.path.exists, (path, *ancestors(path), "/")))
        if path.startswith(PROJECT):  # what is there differs from project to project
            self._add("write", PROJECT if is_file else path)
        elif not os.access(nearest, os.W_OK) or (nearest == "/" and not exists):
            return None
        elif not is_file:
            self._add("write", path, is_missing=not exists)
        elif is_within(self._home, directory):
            self._file_at_home(path, is_database(path) or bool(_DATABASE.search(name)))
        else:  # a journal, a lock or the next version goes beside it
            self._add("write", directory, is_missing=not os.path.exists(directory))
        return start + path

    def _file_at_home(self, path: str, is_a_database: bool) -> None:
        """The whole home directory is too much for one file, where the file alone will do."""
        exists, header = os.path.exists(path), b""
        with suppress(OSError), open(path, "rb") as file:
            header = file.read(20)
        # Others must see a write-ahead log, and only SQLite takes an empty file for a new one.
        has_log = header.startswith(b"SQLite format 3") and header[18:] == b"\2\2"
        is_sqlite = is_a_database and "duck" not in " ".join(self._launch.command).lower()
        if has_log or not (exists or is_sqlite):
            self.questions[os.path.dirname(path)] = f"it must make files beside {path}"
        else:
            self._add("write", path)
            self.create += [] if exists else [path]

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

    def _add(
        self, access: str, path: str, as_named: bool = False, *, is_missing: bool = False
    ) -> None:
        """Grants a path unless it is too broad. `as_named`: it is what the server serves."""
        real = path if path.startswith(PROJECT) else os.path.realpath(path)
        if credential_store(real, self._home):
            self._notes.append(f"{path} holds credentials, so it is not granted")
        elif is_within(self._home, real) and not as_named:
            self._notes.append(f"{path} covers your whole home directory, so it is not granted")
        elif not any(is_within(real, own) for own in ("/usr", "/dev", "/proc")) or as_named:
            self.paths[access].append(path)
            self.create += [f"{path}/"] if is_missing else []


def _first_argument(command: list[str]) -> int:
    """The index of the first word that is the server's own, and not its runner's."""
    with suppress(RequestError):
        if runner := recognise(command):
            return len(command) - len(runner.arguments)
    return 1 + next((at for at, word in enumerate(command) if _SCRIPT.search(word)), 0)


def network_grants(texts: list[str]) -> dict[str, Any]:
    """The profile's network keys for the URLs in some arguments and variables."""
    return merge(_keys(*found) for text in texts for found in _endpoints(text))


def hosted_at(settings: Mapping[str, str], recipe: Recipe) -> dict[str, Any]:
    """The network keys for an instance of the service that is not at the usual address."""
    named = (settings[name] for name in recipe.host_settings if settings.get(name))
    return network_grants([one if "://" in one else f"https://{one}" for one in named])


def address_grants(settings: Mapping[str, str]) -> dict[str, Any]:
    """The same for a pair such as DB_HOST and DB_PORT, since only web ports can wait for a yes."""
    found = []
    for name, hostname in settings.items():
        stem = re.sub(r"host(name)?$", "", name, flags=re.IGNORECASE)
        usual = next((port for kind, port in _PORTS.items() if kind in name.lower()), 0)
        port = (
            settings.get(f"{stem}PORT")
            or settings.get(f"{stem}port")
            or (usual if stem != name else 0)
        )
        # A bare pair is as likely to be where the server itself listens.
        is_own = not stem.strip("-") and hostname in (LOCALHOST, "127.0.0.1")
        with suppress(ValueError):
            if stem != name and 0 < int(port) < 65536 and hostname != "0.0.0.0" and not is_own:
                found.append(_keys(canonical_hostname(hostname), int(port)))
    return merge(found)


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
