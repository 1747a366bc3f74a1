"""Points a host's entries at sandboxd, and back."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import clients
from sandboxd.admin.importing.disabled import Switches
from sandboxd.admin.importing.docker import as_container
from sandboxd.admin.importing.draft import Addition, Draft, Tables, numbered
from sandboxd.admin.importing.host_file import Entry, HostFile, Location
from sandboxd.admin.importing.journal import Journal, Record, digest
from sandboxd.admin.importing.launch import PROJECT, read_launch
from sandboxd.admin.importing.packages import resolve_package
from sandboxd.base.errors import HostError, RequestError, SandboxdError
from sandboxd.config.files import write_text

# A shim must find the same daemon as this command, although a host passes on few variables.
_PLACES = ("SANDBOXD_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")


@dataclass
class Plan:
    file: HostFile
    additions: dict[Location, Addition] = field(default_factory=dict)
    changes: dict[Location, dict[str, Any]] = field(default_factory=dict)
    left_alone: dict[Location, str] = field(default_factory=dict)  # and why
    failed: dict[Location, str] = field(default_factory=dict)
    client: str | None = None
    client_tables: Tables = field(default_factory=dict)
    hidden: dict[str, list[str]] = field(default_factory=dict)  # as in a Record


def plan(file: HostFile, draft: Draft, skip: Collection[str], *, ask: bool) -> Plan:
    """Adds the file's servers to the draft."""
    made, switches = Plan(file), Switches(file, Path(draft.home))
    for location, entry in file.entries.items():
        try:
            if reason := "--skip names it" if entry.name in skip else switches.exemption(entry):
                made.left_alone[location] = reason
                continue
            launch = as_container(read_launch(file, entry, draft.home), draft.home)
            made.additions[location] = draft.include(
                _names(file, entry), resolve_package(launch, draft.home)
            )
        except SandboxdError as error:
            made.failed[location] = str(error)
        except ValueError:  # from the system, of a NUL or a lone surrogate in a path
            made.failed[location] = "it holds a character that no command line can"
    if servers := [addition.name for addition in made.additions.values()]:
        made.client, made.client_tables = clients.allow(file, draft, servers, ask=ask)
        new = [addition.name for addition in made.additions.values() if addition.tables]
        made.hidden = {name: clients.hide(draft, name, made.client) for name in new}
    for location, addition in made.additions.items():
        made.changes[location] = _rewritten(made, file.entries[location], addition, draft)
    file.changed(made.changes)  # to fail now, if at all
    return made


def shim(server: str, *options: str) -> dict[str, Any]:
    """The host's entry for one server."""
    script = Path(sys.executable).with_name("sandboxd")
    program = [str(script)] if script.exists() else [sys.executable, "-m", "sandboxd"]
    entry = {"command": program[0], "args": [*program[1:], "mcp", "--only", server, *options]}
    env = {n: os.path.abspath(os.path.expanduser(v)) for n in _PLACES if (v := os.environ.get(n))}
    return entry | ({"env": env} if env else {})


def carry_out(made: Plan, draft: Draft, undo: ExitStack) -> Path:
    """Writes the backup, which it returns, then the config, and the host's file last."""
    # Hosts write to their files while they run, and starting the servers took a while.
    file = HostFile(made.file.path, Path(draft.home))
    if any(file.entries.get(at) != made.file.entries[at] for at in made.changes):
        raise HostError(f"{file.path} was changed meanwhile; run the command again")
    text = file.changed(made.changes)
    additions = made.additions.values()
    record = Record(
        path=os.path.realpath(file.path),
        written=digest(text),
        entries=[(list(location), one.name) for location, one in made.additions.items()],
        client=made.client,
        hidden=made.hidden,
        tables=[*(one.tables for one in additions), made.client_tables],
        secrets={
            str(path): digest(value)
            for one in additions
            for path, value in one.files.items()
            if isinstance(value, str) and one.tables
        },
    )
    backup = Journal(draft.dirs).add(record, file.text, undo)
    draft.save(undo)
    write_text(file.path, text)
    return backup


def take_back(path: Path, draft: Draft, say: Callable[[str], None]) -> None:
    """Undoes every import of a file, and keeps what was changed since."""
    journal, home = Journal(draft.dirs), Path(draft.home)
    records = {b: r for b, r in journal.records().items() if r.path == os.path.realpath(path)}
    if not records:
        raise RequestError(f"no import of {path} is on record")
    for backup, record in reversed(records.items()):
        now, then = HostFile(path, home), HostFile(path, home, backup)
        changes = {}
        for location in (tuple(location) for location, _ in record.entries):
            if (entry := now.entries.get(location)) and entry.is_sandboxed:
                blank: dict[str, Any] = {"command": "", "args": [], "env": {}}
                old = then.entries[location].table
                changes[location] = {k: old.get(k) or blank[k] for k in blank if k in entry.table}
                say(f"{entry.name}: the host starts it itself again")
            else:
                say(f"{location[-1]}: changed since the import; its old entry is in {backup}")
        write_text(path, then.text if digest(now.text) == record.written else now.changed(changes))
        _withdraw(backup, record, journal, draft, say)
        journal.remove(backup, keep_backup=len(changes) < len(record.entries))


def _withdraw(
    backup: Path, record: Record, journal: Journal, draft: Draft, say: Callable[[str], None]
) -> None:
    """Takes an import's tables out of the config. What another still needs passes to that one."""
    others = {b: r for b, r in journal.records().items() if b != backup}
    for _, server in record.entries:
        needed = any(r.client == record.client and server in r.servers for r in others.values())
        if record.client and not needed:
            draft.list_server(record.client, "allow", server, listed=False)
    # Servers first: `default` can go only once it denies none of them.
    for tables in sorted(filter(None, record.tables), key=lambda one: "clients" in one):
        servers, client_tables = tables.get("servers", {}), tables.get("clients", {})
        heirs = [
            heir
            for heir, other in others.items()
            if servers.keys() & other.servers or (client_tables and other.client)
        ]
        if servers and heirs:
            others[heirs[0]].secrets |= record.secrets
            others[heirs[0]].hidden |= {name: record.hidden.get(name, []) for name in servers}
        elif servers:
            for section in ("servers", "profiles"):
                for name, table in tables.get(section, {}).items():
                    if not draft.remove(section, name, table):
                        say(f"[{section}.{name}] stays in the config: it was changed, or is in use")
            for name in servers.keys() - draft.config.settings.servers.keys():
                for client in record.hidden.get(name, ()):
                    draft.list_server(client, "deny", name, listed=False)
        for name, table in client_tables.items():  # `default` is last, and goes only with the last
            if name != "default":
                draft.remove("clients", name, table | {"allow": []})
            elif len(draft.config.settings.clients) == 1:
                draft.remove("clients", name, table)
        if heirs:
            others[heirs[0]].tables.append(tables)
            journal.update(heirs[0], others[heirs[0]])
    with ExitStack() as undo:
        draft.save(undo)
        undo.pop_all()
    for file, written in record.secrets.items():
        secret = Path(file)
        in_use = secret.parent.name in draft.config.settings.servers
        if (
            not in_use
            and secret.is_file()
            and digest(secret.read_text("utf-8", "replace")) == written
        ):
            secret.unlink()


def _names(file: HostFile, entry: Entry) -> Iterator[str]:
    """The host goes on calling it by its old name, whichever of these it gets."""
    plain, longer = (
        re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip(".-")[:64] or "server"
        for name in (
            entry.name,
            f"{entry.name}-{entry.project.name if entry.project else file.host.client}",
        )
    )
    yield plain
    yield from numbered(longer)


def _rewritten(made: Plan, entry: Entry, addition: Addition, draft: Draft) -> dict[str, Any]:
    options = ["--client", made.client] if made.client else []
    server = draft.config.settings.servers[addition.name]
    tables = [layer.values for layer in draft.config.layers(server.profile)[1:]]
    if server.projects:
        options += ["--project", server.projects[0]]
    elif PROJECT in json.dumps([server.command, server.args, server.env, tables]):
        variable = made.file.host.project_variable
        options += ["--project", variable] if variable else []
    values = shim(addition.name, *options)
    if old := entry.table.get("env"):
        values["env"] = values.get("env", {}) | {name: old[name] for name in old if name == "PATH"}
    return values
