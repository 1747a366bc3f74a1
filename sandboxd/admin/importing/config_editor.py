"""Edits sandboxd.toml in memory, validating each step. Only `save` writes the file."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import tomlkit

from sandboxd.admin.importing import tokens
from sandboxd.admin.importing.launch import Launch, Prompted
from sandboxd.admin.importing.proposal import Proposal, propose
from sandboxd.admin.importing.remote import Remote
from sandboxd.base.errors import ConfigError, HostError, RequestError
from sandboxd.base.paths import Dirs
from sandboxd.config import loading, saving
from sandboxd.config.document import DocumentError
from sandboxd.config.files import read_text, write_text
from sandboxd.config.layers import merge
from sandboxd.config.sections.clients import DEFAULT
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.config.toml_writer import toml_key, toml_table
from sandboxd.servers.recipe_files import by_name

Tables = dict[str, dict[str, Any]]  # by section, then by name


@dataclass
class Addition:
    name: str
    tables: Tables  # none if the config has this server already
    files: dict[Path, str | Prompted] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    create: list[str] = field(default_factory=list)  # these two as in a Proposal
    questions: dict[str, str] = field(default_factory=dict)


class ConfigEditor:
    def __init__(self, dirs: Dirs, home: str) -> None:
        self.dirs, self.home = dirs, home
        self._saved = self._text = loading.read(dirs.config)
        self.config = loading.load(dirs.config, self._text)
        self._files: dict[Path, str | Prompted] = {}
        self.added: dict[str, Addition] = {}  # the servers that are new, by name
        self._made: dict[str, ExitStack] = {}  # by server: removes what `write_secrets` made
        self._holds_credential = False
        self.new_clients: set[str] = set()

    def include(
        self,
        names: Iterable[str],
        launch: Launch | Remote,
        profile: Mapping[str, Any] = {},
        server: Mapping[str, Any] = {},
        shared: Iterable[str] = (),
    ) -> Addition:
        """Adds a server under the first free name. `profile` and `server` override the proposal.

        If it equals one of the `shared` servers, which another host may call otherwise, it is that.
        """
        names, servers = iter(names), self.config.settings.servers
        first = next(names)
        url = launch.server["url"] if isinstance(launch, Remote) else None
        alike = [one for one in shared if one in servers and servers[one].url == url]
        for name in chain([first] * (first in servers), alike, [first], names):
            secrets = self.dirs.config_dir / "secrets" / name
            if isinstance(launch, Remote):
                proposal = launch.propose(self.home, secrets)
            else:
                proposal = propose(launch, self.home, secrets, by_name(self.dirs.config_dir))
            if self._has(name, proposal):
                addition = Addition(name, {}, proposal.files)
                break
            taken = name in self.config.settings.servers or not self._can_keep(proposal.files)
            if not taken:
                addition = self.added[name] = self._new(name, proposal, profile, server)
                break
        else:
            raise RequestError(f"another server is called {name!r}; choose another name")
        self._files |= addition.files
        return addition

    def amend(self, name: str, section: str, key: str, value: str) -> bool:
        """Adds to a list of a new server or of its own profile. False if it has no such table."""
        tables = self.added[name].tables if name in self.added else {}
        edits = [saving.Edit((section, own, key), value) for own in tables.get(section, {})]
        self._set_text(saving.edited(self.dirs.config, self._text, edits))
        for edit in edits:
            saving.apply(tables, edit)
        return bool(edits)

    def switch_on(self, name: str, key: str) -> None:
        """Sets a key of a new server to true."""
        self._edit(lambda document: document["servers"][name].update({key: True}))
        self.added[name].tables["servers"][name][key] = True

    def withdraw(self, name: str) -> None:
        """Takes a new server out again, with its profile and the files that were made for it."""
        if addition := self.added.pop(name, None):
            for client in self.config.settings.clients:
                for key in ("allow", "deny"):
                    self.list_server(client, key, name, listed=False)
            for section in ("servers", "profiles"):
                for own, table in addition.tables.get(section, {}).items():
                    self.remove(section, own, table)
            self._made.pop(name, ExitStack()).close()

    def add_client(self, name: str, table: Mapping[str, Any]) -> Tables:
        """Adds a client, and returns the new tables."""
        tables: Tables = {"clients": {name: dict(table)}}
        # Once a client is defined, unnamed callers get only what `default` allows.
        if not self.config.settings.clients:
            tables["clients"][DEFAULT] = {"allow": ["*"]}
        self._append(tables)
        self.new_clients.add(name)
        return tables

    def list_server(self, client: str, key: str, server: str, *, listed: bool) -> bool:
        """Adds a server to a client's `allow` or `deny`, or removes it. True if that changed it."""
        pattern = f"server:{server}"
        table = self.config.document.data.get("clients", {}).get(client)
        if table is None or (pattern in table.get(key, ())) == listed:
            return False

        def change(document: Any) -> None:
            own = document["clients"][client]
            if key not in own:
                own[key] = [pattern]
            elif listed:
                own[key].append(pattern)
            elif key == "deny" and own[key] == [pattern]:
                del own[key]
            else:
                own[key].remove(pattern)

        self._edit(change)
        return True

    def remove(self, section: str, name: str, expected: Mapping[str, Any]) -> bool:
        """Removes a table if it equals `expected` and the config is valid without it."""
        if self.config.document.data.get(section, {}).get(name) == expected:
            with suppress(ConfigError):
                self._edit(lambda document: document[section].pop(name))
                return True
        return False

    def write_secrets(self, undo: ExitStack, ask: Callable[[str, Path], str]) -> None:
        """Also makes the missing paths that the new servers are to be granted."""
        for path, value in self._files.items():
            if not path.exists():
                text = ask(value.prompt, path) if isinstance(value, Prompted) else value
                made = self._undo_of(path.parent.name, undo)
                for directory in (path.parent.parent, path.parent):
                    if not directory.exists():
                        made.callback(_remove_if_empty, directory)
                write_text(path, text)
                made.callback(path.unlink)
        for name, addition in self.added.items():
            for spelt in addition.create:
                self.create(name, spelt)
            self._undo_of(name, undo)

    def create(self, name: str, spelt: str) -> None:
        """Makes a missing file for a new server, or a directory if the path ends in `/`."""
        with suppress(OSError):  # the trial start says that it is missing
            _create(spelt, self._made.setdefault(name, ExitStack()))

    def _undo_of(self, name: str, undo: ExitStack) -> ExitStack:
        return undo.enter_context(self._made.setdefault(name, ExitStack()))

    def save(self, undo: ExitStack) -> None:
        path, before = self.dirs.config, self._saved
        if self._text == before:
            return
        if loading.read(path) != before:
            raise HostError(f"{path} was changed meanwhile; run the command again")
        existed = path.exists()
        write_text(path, self._text, 0o600 if self._holds_credential else None)
        undo.callback(lambda: write_text(path, before) if existed else path.unlink())
        self._saved = self._text

    def _has(self, name: str, proposal: Proposal) -> bool:
        table = self.config.document.data.get("servers", {}).get(name)
        if table is None or _identity(table) != _identity(proposal.server):
            return False
        layers = self.config.layers(table.get("profile", "default"))
        image = merge(layer.values for layer in layers).get("image")
        return image == proposal.profile.get("image") and self._can_keep(proposal.files)

    def _can_keep(self, files: Mapping[Path, str | Prompted]) -> bool:
        """Whether these secret files can be written without replacing a different token."""
        for path, value in files.items():
            held = read_text(path).strip() if path.exists() else self._files.get(path, value)
            if isinstance(value, str) and held not in (value, value.strip()):
                return False
        return True

    def _new(
        self, name: str, proposal: Proposal, profile: Mapping[str, Any], server: Mapping[str, Any]
    ) -> Addition:
        own = next(n for n in numbered(name) if n not in self.config.profile_names)
        # A profile that the user names replaces the whole proposal, except for the image.
        kept = ("backend", "image") if "extends" in profile else proposal.profile
        grants = merge([{k: v for k, v in proposal.profile.items() if k in kept}, profile])
        tables: Tables = {"profiles": {own: grants}}
        if list(grants) == ["extends"]:
            own, tables = grants["extends"], {}
        table: dict[str, Any] = proposal.server | {"profile": own} | dict(server)
        tables["servers"] = {name: table}
        if "extends" in profile and table.pop("ask_paths", None) and table.get("state"):
            table["env"] = {"HOME": STATE_DIRECTORY} | table.get("env", {})
        self._append(tables)
        self._holds_credential |= any(_credentials(tables))
        return Addition(
            name, tables, proposal.files, proposal.notes, proposal.create, proposal.questions
        )

    def _append(self, tables: Tables) -> None:
        line_end = "\r\n" if "\r\n" in self._text else "\n"
        gap = "" if not self._text else "\n" if self._text.endswith("\n") else "\n\n"
        try:
            self._set_text(self._text + (gap + _as_toml(tables)).replace("\n", line_end))
        except DocumentError as error:  # its line numbers are of text that is not in the file
            raise RequestError(error.causes) from None

    def _edit(self, change: Callable[[Any], object]) -> None:
        document = tomlkit.parse(self.config.document.text)
        change(document)
        self._set_text(re.sub(r"(\r?\n)\s+\Z", r"\1", document.as_string()).lstrip("\r\n"))

    def _set_text(self, text: str) -> None:
        self.config = loading.load(self.dirs.config, text)
        self._text = text


def _identity(table: Mapping[str, Any]) -> list[object]:
    """The keys that make two tables the same server. Profile, lifetime and HOME may differ."""
    env = {name: value for name, value in table.get("env", {}).items() if name != "HOME"}
    keys = ("args", "url", "headers", "projects", "package_directory")
    command = list(table.get("command", ()))
    if command[:1] in (["npx"], ["uvx"]):  # READMEs spell one package in several ways
        command[1:2] = [word for word in command[1:2] if word not in ("-y", "--yes")]
        command[1:2] = [word.removesuffix("@latest") for word in command[1:2]]
    sources = {  # where a secret may go follows the user's answers
        name: one.get("env") or {key: one.get(key) for key in ("file", "command", "credential")}
        for name, one in table.get("secrets", {}).items()
    }
    return [env, sources, command, *map(table.get, keys)]


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name[:59]}-{number}" for number in range(2, 1000))


def masked(tables: Tables) -> Tables:
    """A copy for display, with the credentials in commands masked."""
    hidden = sorted(_credentials(tables), key=len, reverse=True)

    def mask(word: str) -> str:
        for one in hidden:  # leave a user name that equals the password
            around = ":{}@" if f":{one}@" in word else "{}"
            word = word.replace(around.format(one), around.format("***"))
        return word

    servers = {
        name: table
        | {key: list(map(mask, table[key])) for key in ("command", "args") if key in table}
        | ({"url": mask(table["url"])} if "url" in table else {})
        for name, table in tables.get("servers", {}).items()
    }
    return tables | {"servers": servers} if servers else tables


def masked_toml(tables: Tables) -> str:
    return _as_toml(masked(tables))


def _credentials(tables: Tables) -> Iterator[str]:
    for table in tables.get("servers", {}).values():
        words = table.get("command") or table.get("args", ())
        # What is left of a URL without its placeholders.
        words = [re.sub(r"\{\w+\}", "", table["url"])] if "url" in table else words
        yield from filter(None, tokens.within(words))


def _as_toml(tables: Tables) -> str:
    return "\n".join(
        toml_table(f"[{toml_key(section, name)}]", table)
        for section, named in tables.items()
        for name, table in named.items()
    )


def _create(spelt: str, undo: ExitStack) -> None:
    path = Path(spelt)
    for step in reversed([one for one in (path, *path.parents) if not one.exists()]):
        if step == path and not spelt.endswith("/"):
            step.touch(exist_ok=False)
            undo.callback(step.unlink, missing_ok=True)
        else:
            step.mkdir()
            undo.callback(_remove_if_empty, step)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
