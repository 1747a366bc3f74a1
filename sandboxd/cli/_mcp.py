"""Implements `sandboxd mcp` over stdio without typer. mcp.py declares the options."""

import signal
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._without_typer import fill_closed_streams, plain_options, variable
from sandboxd.client import fields
from sandboxd.client.light import protobuf
from sandboxd.shim import front
from sandboxd.shim.host_process import host_process


class Options(NamedTuple):
    client: str | None = None
    project: str | None = None
    only: str = ""
    on_demand: bool = False
    profile: str = ""
    read: Sequence[str] = ()
    write: Sequence[str] = ()
    network: Sequence[str] = ()
    publish: Sequence[str] = ()
    env: Sequence[str] = ()
    keep: bool = False


def parse(words: list[str]) -> Options | None:
    """None if typer has to do it."""
    found = plain_options(words, Options._field_defaults)
    return Options(**found[0]) if found and not found[1] else None


def caller(options: Options, host: str) -> bytes:
    """The serialized `Caller`."""
    shell = fields.profile(options._asdict() | {"env": dict(map(variable, options.env))})
    shell["keep"] = options.keep
    own: fields.Fields = {"only_server": options.only, "on_demand": options.on_demand}
    if any(shell.values()):
        if options.only:
            raise RequestError(
                "--profile, --keep and grants are for the built-in tools, which --only leaves out; "
                f"a server's profile is set under [servers.{options.only}] in the config"
            )
        own["shell"] = shell
    who = fields.caller(options.client, options.project) | own | {"host_process": host}
    return protobuf.encode(protobuf.CALLER, who)


def serve(options: Options) -> NoReturn:
    fill_closed_streams()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    host = host_process()
    front.serve(Dirs.find(), host, caller(options, host))
