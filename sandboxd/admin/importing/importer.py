"""Rewrites an MCP host's server entries to go through sandboxd, and undoes that."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import clients, hosts
from sandboxd.admin.importing.config_editor import Addition, ConfigEditor, Tables, numbered
from sandboxd.admin.importing.disabled import DisabledServers
from sandboxd.admin.importing.docker import as_container
from sandboxd.admin.importing.host_config import REMOTE_KEYS, Entry, HostConfig, Location
from sandboxd.admin.importing.journal import Journal, Record, digest
from sandboxd.admin.importing.launch import PROJECT, read_launch
from sandboxd.admin.importing.packages import resolve_package
from sandboxd.admin.importing.remote import read_remote
from sandboxd.base.caller_environment import SECRETS_TO_SEND
from sandboxd.base.errors import HostError, RequestError, SandboxdError
from sandboxd.config.files import write_text

# MCP hosts pass on few variables, and the shim needs these to find the same daemon.
_DIRECTORY_VARIABLES = ("SANDBOXD_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")


@dataclass
class ImportPlan:
    file: HostConfig
    additions: dict[Location, Addition] = field(default_factory=dict)
    changes: dict[Location, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[Location, str] = field(default_factory=dict)  # with the reason
    failed: dict[Location, str] = field(default_factory=dict)
    client: str | None = None
    client_tables: Tables = field(default_factory=dict)
    hidden: dict[str, list[str]] = field(default_factory=dict)  # as in a Record


def make_plan(
    file: HostConfig, editor: ConfigEditor, skip: Collection[str], *, ask: bool
) -> ImportPlan:
    """Adds the file's servers to the editor, and works out their new entries."""
    plan, disabled = ImportPlan(file), DisabledServers(file, Path(editor.home))
    records = Journal(editor.dirs).records().values()
    imported = [n for r in records if r.path != os.path.realpath(file.path) for n in r.servers]
    for location, entry in file.entries.items():
        try:
            if reason := "--skip names it" if entry.name in skip else disabled.skip_reason(entry):
                plan.skipped[location] = reason
                continue
            home = editor.home
            source = read_remote(file, entry, home) or resolve_package(
                as_container(read_launch(file, entry, home), home), home
            )
            mine = {one.name for one in plan.additions.values()}
            shared = [name for name in (*imported, *editor.added) if name not in mine]
            plan.additions[location] = editor.include(_names(file, entry), source, shared=shared)
        except SandboxdError as error:
            plan.failed[location] = str(error)
        except ValueError:  # a NUL or a lone surrogate in a path
            plan.failed[location] = "it holds a character that no command line can"
    if servers := [addition.name for addition in plan.additions.values()]:
        plan.client, plan.client_tables = clients.allow(file, editor, servers, ask=ask)
        new = [addition.name for addition in plan.additions.values() if addition.tables]
        plan.hidden = {name: clients.hide(editor, name, plan.client) for name in new}
    for location, addition in plan.additions.items():
        plan.changes[location] = _rewritten(plan, file.entries[location], addition, editor)
    file.changed(plan.changes)  # raises now if the file cannot be rewritten
    return plan


def leave_out(
    plans: Iterable[ImportPlan], editor: ConfigEditor, failed: Mapping[str, object]
) -> None:
    """Takes servers out of the plans, by their names in the config. The others go ahead."""
    for name in failed:
        editor.withdraw(name)
    for plan in plans:
        for location, addition in list(plan.additions.items()):
            if addition.name in failed:
                plan.failed[location] = str(failed[addition.name])
                del plan.additions[location], plan.changes[location]
                plan.hidden.pop(addition.name, None)


def shim(server: str, *options: str) -> dict[str, Any]:
    """The MCP host's entry that runs `sandboxd mcp` for one server."""
    return shim_entry("--only", server, *options)


def shim_entry(*options: str) -> dict[str, Any]:
    script = Path(sys.executable).with_name("sandboxd")
    program = [str(script)] if script.exists() else [sys.executable, "-m", "sandboxd"]
    entry = {"command": program[0], "args": [*program[1:], "mcp", *options]}
    env = {
        n: os.path.abspath(os.path.expanduser(v))
        for n in _DIRECTORY_VARIABLES
        if (v := os.environ.get(n))
    }
    return entry | ({"env": env} if env else {})


def apply(plan: ImportPlan, editor: ConfigEditor, undo: ExitStack) -> Path:
    """Writes a backup, the config and the MCP host's file, in that order. Returns the backup."""
    # Hosts write to their files while they run, and starting the servers took a while.
    file = HostConfig(plan.file.path, Path(editor.home))
    if any(file.entries.get(at) != plan.file.entries[at] for at in plan.changes):
        raise HostError(f"{file.path} was changed meanwhile; run the command again")
    text = file.changed(plan.changes)
    additions = plan.additions.values()
    record = Record(
        path=os.path.realpath(file.path),
        written=digest(text),
        entries=[(list(location), one.name) for location, one in plan.additions.items()],
        client=plan.client,
        hidden=plan.hidden,
        tables=[*(one.tables for one in additions), plan.client_tables],
        secrets={
            str(path): digest(value)
            for one in additions
            for path, value in one.files.items()
            if isinstance(value, str) and one.tables
        },
    )
    backup = Journal(editor.dirs).add(record, file.text, undo)
    editor.save(undo)
    write_text(file.path, text)
    return backup


def undo_import(
    path: Path, editor: ConfigEditor, say: Callable[[str], None], only: Path | None = None
) -> None:
    """Undoes every import of a file, or `only` that of a backup. Keeps what was changed since."""
    journal, home = Journal(editor.dirs), Path(editor.home)
    records = {b: r for b, r in journal.records().items() if r.path == os.path.realpath(path)}
    records = {backup: one for backup, one in records.items() if only in (None, backup)}
    if not records:
        raise RequestError(f"no import of {path} is on record")
    for backup, record in reversed(records.items()):
        is_restored = _restore_entries(path, home, backup, record, say)
        _remove_tables(backup, record, journal, editor, say)
        journal.remove(backup, keep_backup=not is_restored)


def _restore_entries(
    path: Path, home: Path, backup: Path, record: Record, say: Callable[[str], None]
) -> bool:
    """False if an entry could not be given back, so that the backup is still needed."""
    if not path.exists():
        say(f"{path} is gone; what it held before the import is in {backup}")
        return False
    now, then = HostConfig(path, home), HostConfig(path, home, backup)
    changes = {}
    for location in (tuple(location) for location, _ in record.entries):
        if (entry := now.entries.get(location)) and entry.is_sandboxed:
            blank: dict[str, Any] = {"command": "", "args": [], "env": {}}
            old = then.entries[location].table
            changes[location] = {k: old.get(k) or blank[k] for k in blank if k in entry.table}
            if then.entries[location].url:
                changes[location] = {key: old[key] for key in REMOTE_KEYS if key in old}
            say(f"{entry.name}: the host starts it itself again")
        else:
            say(f"{location[-1]}: changed since the import; its old entry is in {backup}")
    write_text(path, then.text if digest(now.text) == record.written else now.changed(changes))
    return len(changes) == len(record.entries)


def _remove_tables(
    backup: Path, record: Record, journal: Journal, editor: ConfigEditor, say: Callable[[str], None]
) -> None:
    """Removes an import's tables from the config, or hands them to an import that needs them."""
    others = {b: r for b, r in journal.records().items() if b != backup}
    for _, server in record.entries:
        needed = any(r.client == record.client and server in r.servers for r in others.values())
        if record.client and not needed:
            editor.list_server(record.client, "allow", server, listed=False)
    # Servers first: `default` can go only once it denies none of them.
    for tables in sorted(filter(None, record.tables), key=lambda one: "clients" in one):
        servers, client_tables = tables.get("servers", {}), tables.get("clients", {})
        successors = [
            successor
            for successor, other in others.items()
            if servers.keys() & other.servers or (client_tables and other.client)
        ]
        if servers and successors:
            others[successors[0]].secrets |= record.secrets
            others[successors[0]].hidden |= {name: record.hidden.get(name, []) for name in servers}
        elif servers:
            for section in ("servers", "profiles"):
                for name, table in tables.get(section, {}).items():
                    if not editor.remove(section, name, table):
                        say(f"[{section}.{name}] stays in the config: it was changed, or is in use")
            for name in servers.keys() - editor.config.settings.servers.keys():
                for client in record.hidden.get(name, ()):
                    editor.list_server(client, "deny", name, listed=False)
        for name, table in client_tables.items():  # `default` is removed only when no other is left
            if name != "default":
                editor.remove("clients", name, table | {"allow": []})
            elif len(editor.config.settings.clients) == 1:
                editor.remove("clients", name, table)
        if successors:
            others[successors[0]].tables.append(tables)
            journal.update(successors[0], others[successors[0]])
    with ExitStack() as undo:
        editor.save(undo)
        undo.pop_all()
    for file, written in record.secrets.items():
        secret = Path(file)
        in_use = secret.parent.name in editor.config.settings.servers
        if (
            not in_use
            and secret.is_file()
            and digest(secret.read_text("utf-8", "replace")) == written
        ):
            secret.unlink()


def _names(file: HostConfig, entry: Entry) -> Iterator[str]:
    """Candidate names for the server in our config. The MCP host keeps the old name."""
    plain, longer = (
        re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip(".-")[:64] or "server"
        for name in (
            entry.name,
            f"{entry.name}-{entry.project.name if entry.project else file.host.client}",
        )
    )
    yield plain
    yield from numbered(longer)


def _rewritten(
    plan: ImportPlan, entry: Entry, addition: Addition, editor: ConfigEditor
) -> dict[str, Any]:
    options = ["--client", plan.client] if plan.client else []
    server = editor.config.settings.servers[addition.name]
    tables = [layer.values for layer in editor.config.layers(server.profile)[1:]]
    if server.projects:
        options += ["--project", server.projects[0]]
    elif PROJECT in json.dumps([server.command, server.args, server.env, tables]):
        variable = plan.file.host.project_variable
        options += ["--project", variable] if variable else []
    values = shim(addition.name, *options)
    if old := entry.table.get("env"):
        values["env"] = values.get("env", {}) | {name: old[name] for name in old if name == "PATH"}
    if inherited := sorted({secret.env for secret in server.secrets.values() if secret.env}):
        # Some hosts withhold each variable that the entry does not name.
        host, env = plan.file.host, values.setdefault("env", {})
        env |= {name: host.reference % name for name in inherited if host.reference}
        env[SECRETS_TO_SEND] = " ".join(inherited)
        if host is hosts.CODEX and "env_vars" not in entry.table:
            values["env_vars"] = inherited
    return values
