"""`sandboxd add`."""

import json
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._options import Json, Network, Read, Write, repeatable
from sandboxd.cli._output import print_json, say
from sandboxd.cli._without_typer import variable

if TYPE_CHECKING:
    from sandboxd.admin.importing.launch import Launch
    from sandboxd.admin.importing.remote import Remote

_URL = re.compile(r"\s*https?://", re.IGNORECASE)

app = typer.Typer()


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="What to call the server, or just its URL.")],
    command: Annotated[
        list[str] | None, typer.Argument(help="Its URL, or its command line after --.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this profile, and propose none.")
    ] = None,
    read: Read = None,
    write: Write = None,
    network: Network = None,
    env: Annotated[
        list[str] | None, repeatable("NAME[=VALUE]", "Set a variable. A token becomes a secret.")
    ] = None,
    header: Annotated[
        list[str] | None, repeatable("'NAME: VALUE'", "For a URL. A token becomes a secret.")
    ] = None,
    lifetime: Annotated[
        Literal["call", "connection"] | None, typer.Option(help="How long one sandbox lasts.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would be added.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Add an MCP server to the config, if it starts in its sandbox or answers at its URL."""
    from sandboxd.admin.importing.config_editor import ConfigEditor, masked, masked_toml
    from sandboxd.admin.importing.docker import as_container
    from sandboxd.admin.importing.importer import shim
    from sandboxd.admin.importing.launch import PROJECT, Launch
    from sandboxd.admin.importing.packages import resolve_package
    from sandboxd.cli._importing import ask_secret, try_server
    from sandboxd.config.toml_writer import config_path

    home = str(Path.home().resolve())
    editor = ConfigEditor(Dirs.find(), home)
    if not command:
        name, command = _name_for(name), [name]
    launch = Launch(command, dict(map(variable, env or ())), directory=os.getcwd())
    remote = _as_remote(launch, header or [])
    if remote and (read or write or lifetime or (env and not remote.is_bridged)):
        raise RequestError("--read, --write, --env and --lifetime do not apply to a remote server")
    grants = {
        key: [
            p if p.startswith(PROJECT) else config_path(launch.absolute(p, home), home)
            for p in paths or ()
        ]
        for key, paths in (("read", read), ("write", write))
    }
    wanted = {k: v for k, v in ({"extends": profile} | grants | {"network": network}).items() if v}
    server = {"lifetime": lifetime} if lifetime else {}
    source = remote or resolve_package(as_container(launch, home), home)
    addition = editor.include([name], source, wanted, server)
    entry = shim(name)
    tables = masked_toml(addition.tables)
    notes = [f"{path.name} is kept in {path}" for path in addition.files] + addition.notes
    if not tables:
        notes = [f"{name} is in {editor.dirs.config} already, and stays as it is there"]
    elif editor.config.settings.clients:
        notes.append(f'a client sees it only if its `allow` covers "server:{name}"')
    if not as_json:
        say(tables + "".join(f"# Note: {note}.\n" for note in notes))
    count = None
    if not dry_run:
        with ExitStack() as undo:
            editor.write_secrets(undo, ask_secret)
            count = try_server(editor, name)
            editor.save(undo)
            undo.pop_all()
    if as_json:
        print_json(
            {"config": masked(addition.tables), "notes": notes, "entry": entry, "tools": count}
        )
    elif dry_run:
        print("Nothing was written.")
    else:
        say(f"It is in {editor.dirs.config}. An MCP host's entry for it is:")
        print(f"{json.dumps(name)}: {json.dumps(entry)}")


def _name_for(url: str) -> str:
    """`linear` for https://mcp.linear.app/mcp."""
    from urllib.parse import urlsplit

    if not _URL.match(url):
        raise RequestError("after the name, give the server's URL, or -- and its command line")
    try:
        labels = (urlsplit(url.strip()).hostname or "").split(".")
    except ValueError:
        labels = []
    named = (one for one in labels if re.fullmatch("[a-z][a-z0-9-]*", one))
    return next((one for one in named if one not in ("mcp", "api", "www")), "remote")


def _as_remote(launch: "Launch", headers: list[str]) -> "Remote | None":
    from sandboxd.admin.importing.remote import Remote, read_bridge

    remote, (first, *others) = Remote(launch), launch.command
    if _URL.match(first):
        if others:
            raise RequestError("nothing may follow the URL; quote a header, as in --header 'A: b'")
        remote.set_url(first)
    elif not read_bridge(remote, launch.command, launch.env):
        if headers:
            raise RequestError("--header is for a server that has a URL")
        return None
    for line in headers:
        remote.add_header_line(line)
    return remote
