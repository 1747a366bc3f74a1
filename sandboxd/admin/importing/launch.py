"""Reads how an MCP host starts a server, with the host's variables filled in."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import hosts
from sandboxd.admin.importing.env_file import read_dotenv
from sandboxd.admin.importing.host_config import Entry, HostConfig
from sandboxd.admin.importing.tokens import names_a_token
from sandboxd.base.errors import RequestError
from sandboxd.config.files import read_text

PROJECT = "{project}"
_KINDS: dict[type, str] = {str: "a string", list: "a list", dict: "a table of names and values"}


@dataclass(frozen=True)
class Inherited:
    """A token that the host takes from its own environment."""

    variable: str


@dataclass(frozen=True)
class Prompted:
    """A value that the host asks the user for."""

    prompt: str


Value = str | Inherited | Prompted


@dataclass
class Launch:
    command: list[str]
    env: dict[str, Value] = field(default_factory=dict)
    directory: str = PROJECT  # what a relative path starts from
    enter_directory: bool = False  # the entry asks to be started there
    project: str | None = None  # set if the server belongs to one project
    profile: dict[str, Any] = field(default_factory=dict)  # keys that the command itself sets
    state: bool = False
    package_directory: str | None = None
    notes: list[str] = field(default_factory=list)

    def absolute(self, path: str, home: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = home + path[1:]
        joined = path if path.startswith(PROJECT) else os.path.join(self.directory, path)
        return os.path.normpath(joined)


def read_launch(file: HostConfig, entry: Entry, home: str) -> Launch:
    """Reads an entry's command and variables. Raises RequestError if it cannot be imported."""
    table = entry.table
    project = os.path.realpath(entry.project) if entry.project else None
    launch = Launch([], directory=project or PROJECT, project=project)
    variables = Variables(file, launch, home)
    command = variables.fill(_typed(table, "command", str))
    arguments = [variables.fill(_scalar(word, "args")) for word in _typed(table, "args", list)]
    try:  # Cursor takes a whole command line here
        whole = " " in command and not os.path.exists(command) and not arguments
        launch.command = (shlex.split(command) if whole else [command]) + arguments
    except ValueError as error:
        raise RequestError(f"its command cannot be read: {error}") from None
    if not command.strip():
        raise RequestError("its command is empty")
    if directory := _typed(table, "cwd", str):
        launch.directory = launch.absolute(variables.fill(directory), home)
        launch.enter_directory = True
    if table.get("sandboxEnabled"):
        launch.notes.append(
            "switch off `sandboxEnabled`, or the host may cut it off from the daemon"
        )
    if name := _typed(table, "envFile", str):
        launch.env |= read_dotenv(env_file_path(launch, variables.fill(name), home))
    for one in _typed(table, "env_vars", list):
        inherit(launch, _scalar(one.get("name") if isinstance(one, dict) else one, "env_vars"))
    launch.env |= variables.settings
    for name, value in _typed(table, "env", dict).items():
        if value is not None and name != "PATH":  # the shim passes its own PATH on
            launch.env[name] = variables.value(name, _scalar(value, f"env.{name}"))
    return launch


def inherit(launch: Launch, name: str) -> None:
    """Passes on a variable of the host's by its name."""
    if names_a_token(name):
        launch.env[name] = Inherited(name)
    elif name in os.environ:
        launch.env[name] = os.environ[name]
        launch.notes.append(f"{name} keeps the value that it has now")


def env_file_path(launch: Launch, name: str, home: str) -> str:
    path = launch.absolute(name, home)
    if path.startswith(PROJECT):
        raise RequestError(f"{name} differs from project to project; put its variables in `env`")
    launch.notes.append(f"the variables in {path} are copied; later changes to it have no effect")
    return path


class Variables:
    def __init__(self, file: HostConfig, launch: Launch, home: str) -> None:
        self.pattern = re.compile(file.host.variable or "(?!)")
        self._launch, self._home, self._directory = launch, home, file.path.parent
        project = launch.project or PROJECT
        self._known = dict.fromkeys(("workspaceFolder", "workspaceRoot"), project)
        self._known |= dict.fromkeys(("CLAUDE_PROJECT_DIR", "PWD"), project)
        self._known |= {"userHome": home, "HOME": home, "pathSeparator": "/", "/": "/"}
        if launch.project:
            self._known["workspaceFolderBasename"] = os.path.basename(project)
        self.settings: dict[str, str] = {}  # what the user gave a Gemini extension
        if file.path.name == hosts.GEMINI_EXTENSION:
            if (saved := self._directory / ".env").is_file():
                self.settings = read_dotenv(env_file_path(launch, str(saved), home))
            self._known |= {"extensionPath": str(self._directory), "workspacePath": project}
            self._known |= self.settings
        inputs = file.data.get("inputs")
        self._inputs = {
            f"input:{one.get('id')}": one
            for one in (inputs if isinstance(inputs, list) else ())
            if isinstance(one, dict)
        }

    def value(self, name: str, text: str) -> Value:
        """Fills in a variable's value, except for a token that the host prompts for or inherits."""
        if found := self.pattern.fullmatch(text):
            variable = _name(found)
            described = self._inputs.get(variable, {})
            if variable.startswith("input:") and "default" not in described:
                return Prompted(str(described.get("description", name)))
            is_token = names_a_token(name) or names_a_token(variable)
            has_fallback = found.groupdict().get("default") is not None
            is_inherited = ":" not in variable and variable not in self._known
            if is_token and is_inherited and (variable in os.environ or not has_fallback):
                return Inherited(variable)
        return self.fill(text)

    def fill(self, text: str) -> str:
        return self.pattern.sub(self._lookup, text)

    def _lookup(self, found: re.Match[str]) -> str:
        name, fallback = _name(found), found.groupdict().get("default")
        if name in self._known:
            return self._known[name]
        if name.startswith("file:"):
            path = re.sub("^~(?=/)", lambda _: self._home, name.removeprefix("file:"))
            self._launch.notes.append(f"{found[0]} keeps the value that it has now")
            return read_text(Path(self._directory, path)).strip("\ufeff \t\r\n")
        value = os.environ.get(name) or self._inputs.get(name, {}).get("default", fallback)
        if value is None and name not in os.environ:
            cause = "only the host knows" if ":" in name else "is not set here"
            raise RequestError(f"it uses {found[0]}, which {cause}; write the value in its place")
        self._launch.notes.append(f"{found[0]} keeps the value that it has now")
        return str(value or "")


def _name(found: re.Match[str]) -> str:
    return (found["name"] or found["bare"]).removeprefix("env:")


def _typed(table: Mapping[str, Any], key: str, kind: type) -> Any:
    value = table.get(key)
    if value is not None and not isinstance(value, kind):
        raise RequestError(f"its `{key}` must be {_KINDS[kind]}")
    return value or kind()


def _scalar(value: object, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise RequestError(f"its `{key}` may hold only text")
    return str(value).lower() if isinstance(value, bool) else str(value)
