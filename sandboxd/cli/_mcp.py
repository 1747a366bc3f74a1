"""Implements `sandboxd mcp` over stdio without typer. mcp.py declares the options."""

import signal
from types import SimpleNamespace as Options
from typing import NoReturn

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._without_typer import (
    SHARED_OPTIONS,
    chosen,
    plain_options,
    remote_daemon,
    variable,
)
from sandboxd.client import fields
from sandboxd.client.light import protobuf
from sandboxd.shim.host_process import host_process

OPTIONS = {**SHARED_OPTIONS, "only": "", "on_demand": False, "profile": "", "keep": False}


def parse(words: list[str]) -> Options | None:
    """None if typer has to do it."""
    found = plain_options(words, OPTIONS)
    return chosen(OPTIONS, found[0]) if found and not found[1] else None


def caller(options: Options, host: str, is_remote: bool) -> bytes:
    """The serialized `Caller`."""
    shell = fields.profile(vars(options) | {"env": dict(map(variable, options.env))})
    shell["keep"] = options.keep
    own: fields.Fields = {"only_server": options.only, "on_demand": options.on_demand}
    if any(shell.values()):
        if options.only:
            raise RequestError(
                "--profile, --keep and grants are for the built-in tools, which --only leaves out; "
                f"a server's profile is set under [servers.{options.only}] in the config"
            )
        own["shell"] = shell
    if is_remote and (
        grant := next((key for key in shell if key in SHARED_OPTIONS and shell[key]), None)
    ):
        raise RequestError(f"a remote daemon takes no --{grant}; choose a --profile that has it")
    who = fields.caller(options.client, options.project, is_remote=is_remote)
    return protobuf.encode(protobuf.CALLER, who | own | {"host_process": host})


def serve(options: Options) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    host, target = host_process(), remote_daemon(vars(options))
    who = caller(options, host, bool(target))
    if target:
        from sandboxd.shim import quick_import

        quick_import.prepare()
        from sandboxd.shim import remote_stdio

        remote_stdio.serve(target, who)
    dirs = Dirs.find()
    from sandboxd.shim import front

    front.serve(dirs, host, who)
