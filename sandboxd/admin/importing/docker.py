"""Reads `docker run -i ... IMAGE ARGS` as a container profile."""

import csv
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from sandboxd.admin.importing.env_file import read_docker_env
from sandboxd.admin.importing.launch import PROJECT, Launch, Value, env_file_path, inherit
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.config.sections.servers import STATE_DIRECTORY

_SHORT = {"e": "env", "v": "volume", "w": "workdir", "m": "memory", "u": "user", "l": "label"}
_SHORT |= {"i": "interactive", "t": "tty", "q": "quiet"}
_SWITCHES = {"interactive", "tty", "quiet", "rm", "init", "read-only"}
# Options that can be ignored: the sandbox decides these itself, and none grants access.
_IGNORED = {"name", "label", "pull", "platform", "user", "cap-drop", "security-opt", "tmpfs"}
_IGNORED |= {"network", "net", "cpus", "shm-size", "log-driver", "hostname", "pids-limit"}
_TRANSLATED = {"env", "env-file", "volume", "mount", "entrypoint", "workdir", "memory", "add-host"}
# Options of a mount that don't change what can be read or written.
_NEUTRAL = re.compile(
    r"z|u|nocopy|cached|delegated|consistent|r?(private|shared|slave|bind)|(no)?(exec|suid|dev)"
    r"|type|consistency|(bind-)?propagation|bind-(non)?recursive|volume-nocopy|relabel|chown|"
)
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


def as_container(outer: Launch, home: str) -> Launch:
    """Turns `docker run` into a container launch, and leaves the rest. Raises RequestError."""
    if os.path.basename(outer.command[0]) not in ("docker", "podman"):
        return outer
    words = outer.command[2:] if outer.command[1:2] == ["container"] else outer.command[1:]
    if words[:1] != ["run"]:
        raise RequestError("of an engine's commands, only `run` can be sandboxed")
    del words[0]
    launch = replace(outer, env={}, enter_directory=False, profile={"backend": "container"})
    program, workdir = "", None
    mounts: dict[str, str] = {}  # each mount's path in the container -> its path in the sandbox
    grants: dict[str, list[str]] = {}
    from_files: dict[str, str | None] = {}
    from_options: dict[str, str | None] = {}
    for option, value in _options(words):
        if option == "env":
            name, is_set, text = value.partition("=")
            from_options[name] = text if is_set else None
        elif option == "env-file":
            from_files |= read_docker_env(env_file_path(launch, value, home))
        elif option in ("volume", "mount"):
            source, target, access = _mount(option, value)
            mounts[target] = _new_location(launch, source, home)
            if mounts[target] != STATE_DIRECTORY:
                grants.setdefault(access, []).append(mounts[target])
            elif access == "read":
                raise RequestError(f"the volume {source} is read-only; mount a directory instead")
        elif option == "entrypoint":
            program = value
        elif option == "workdir":
            workdir = value
        elif option == "memory":
            launch.profile["limits"] = {"memory": value}
        elif option == "add-host":
            hostname, _, address = value.replace("=", ":").partition(":")
            address = address.replace("host-gateway", "127.0.0.1")
            launch.profile.setdefault("resolve", {})[hostname] = address
        elif option in ("network", "net") and value == "none":
            launch.profile["network"] = []
    for name, given in (from_files | from_options).items():
        if given is None and name not in outer.env:
            inherit(launch, name)
        else:
            launch.env[name] = outer.env[name] if given is None else given
    if not words:
        raise RequestError("its `run` names no image")
    launch.profile |= {"image": words.pop(0), **grants}
    launch.command = [program, *(new for word in words for new in _moved(word, mounts))]
    launch.env = {name: _moved_value(value, mounts) for name, value in launch.env.items()}
    if workdir:
        launch.profile["workdir"] = _moved_value(workdir, mounts)
    launch.notes += [
        f"what was mounted at {old} is now at {new}" for old, new in mounts.items() if old != new
    ]
    return launch


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Removes the leading options from `words`, and yields those that have a value."""
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word.startswith("--"):
            option, _, value = word[2:].partition("=")
        else:
            letters = word[1:].lstrip("itq") or "i"
            option, value = _SHORT.get(letters[0], ""), letters[1:].removeprefix("=")
        if option not in _SWITCHES | _IGNORED | _TRANSLATED:
            raise RequestError(f"a container profile has nothing like {word.partition('=')[0]}")
        if option not in _SWITCHES:
            yield option, value or (words.pop(0) if words else "")


def _mount(option: str, value: str) -> tuple[str, str, str]:
    """Parses source, target and access. Refuses an unknown option, which may restrict the mount."""
    source = target = ""
    if option == "volume":
        source, target, flags = [*value.split(":", 2), "", ""][:3]
        fields = flags.split(",")
    else:
        fields = next(csv.reader([value.replace("\n", " ")]), [])
    read_only = False
    for field in fields:
        key, has_value, text = field.strip().partition("=")
        key, is_on = key.lower(), _BOOLEANS.get(text.lower()) if has_value else True
        if option == "mount" and key in ("src", "source"):
            source = text
        elif option == "mount" and key in ("dst", "dest", "destination", "target"):
            target = text
        elif key in ("ro", "readonly") and is_on is not None:
            read_only |= is_on
        elif key in ("rw", "readwrite") and is_on is not None:
            read_only |= not is_on
        elif not _NEUTRAL.fullmatch(key):
            raise RequestError(f"a grant has nothing like `{field}` in the mount {value}")
    if not source or not target:
        raise RequestError(f"the mount {value} needs a source and a target")
    if source.endswith(".sock"):
        raise RequestError(f"it mounts the socket {source}, which would be a way out")
    return source, os.path.normpath(target), "read" if read_only else "write"


def _new_location(launch: Launch, source: str, home: str) -> str:
    if source.startswith(("/", ".", "~", PROJECT)):
        return launch.absolute(source, home)
    if launch.state:
        raise RequestError("it mounts several volumes, and a server has one state directory")
    launch.state = True
    launch.notes.append(f"what the volume {source} holds now is not copied")
    return STATE_DIRECTORY


def _moved(word: str, mounts: dict[str, str]) -> list[str]:
    """Rewrites a container path to where the grant is. A parent of mounts becomes all of them."""
    for old in sorted(mounts, key=len, reverse=True):
        if found := re.search(rf"(?:^|(?<==)|(?<=:///)|(?<=://)){re.escape(old)}(?=/|$)", word):
            return [word[: found.start()] + mounts[old] + word[found.end() :]]
    held = [new for old, new in mounts.items() if word.startswith("/") and is_within(old, word)]
    return held or [word]


def _moved_value(value: Value, mounts: dict[str, str]) -> Value:
    return _moved(value, mounts)[0] if isinstance(value, str) else value
