"""Sets up `[clients]` so that an imported server is offered only through its own entry."""

from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from sandboxd.admin.importing import hosts
from sandboxd.admin.importing.config_editor import ConfigEditor, Tables, numbered
from sandboxd.admin.importing.host_config import HostConfig
from sandboxd.admin.importing.journal import Journal
from sandboxd.base.errors import ConfigError
from sandboxd.config.sections.clients import ClientSettings

_ASK = "@destructive"


def allow(
    file: HostConfig, editor: ConfigEditor, servers: list[str], *, ask: bool
) -> tuple[str, Tables]:
    """Lets a client call these servers. Returns the client's name and the tables added."""
    clients = editor.config.settings.clients
    # Don't reuse a client that the user defined or that another entry names.
    in_use = set(_clients_of_plain_entries(file, Path(editor.home)))
    records = Journal(editor.dirs).records().values()
    imported = {name for r in records for tables in r.tables for name in tables.get("clients", ())}

    def fits(name: str) -> bool:
        asks = any(rule.tool == _ASK for rule in clients[name].ask)
        return name in imported | editor.new_clients and (asks or not ask)

    names = (name for name in numbered(file.host.client) if name not in in_use)
    client = next(name for name in names if name not in clients or fits(name))
    patterns = [f"server:{name}" for name in dict.fromkeys(servers)]
    if client in clients:
        for server in servers:
            editor.list_server(client, "allow", server, listed=True)
            editor.list_server(client, "deny", server, listed=False)
        return client, {}
    # What the user restricted for this host holds for the new client too.
    own = editor.config.document.data.get("clients", {}).get(file.host.client, {})
    table = {"allow": patterns} | {key: own[key] for key in ("rate", "approve_in") if key in own}
    asked = own.get("ask", [])
    table["ask"] = [*asked, _ASK] if ask and _ASK not in asked else asked
    table["deny"] = [rule for rule in own.get("deny", ()) if rule not in patterns]
    return client, editor.add_client(client, {key: value for key, value in table.items() if value})


def hide(editor: ConfigEditor, server: str, own_client: str) -> list[str]:
    """Denies a new server to the other clients that would see it, and returns those."""
    return [
        name
        for name, settings in editor.config.settings.clients.items()
        if name != own_client
        and _may_offer(settings, server)
        and editor.list_server(name, "deny", server, listed=True)
    ]


def _may_offer(settings: ClientSettings, server: str) -> bool:
    """Whether the client could see the server. Its tools are unknown, so any name may match."""
    named = [rule.tool for rule in settings.ask if not rule.tool.startswith(("@", "server:"))]
    return any(
        not pattern.startswith("server:") or fnmatchcase(f"server:{server}", pattern)
        for pattern in (*settings.allow, *named)
    )


def _clients_of_plain_entries(file: HostConfig, home: Path) -> Iterator[str | None]:
    yield from (entry.shim_client for entry in file.entries.values())
    for path in hosts.find(home, Path.cwd()):
        with suppress(ConfigError):  # the host cannot read it either
            yield from (entry.shim_client for entry in HostConfig(path, home).entries.values())
