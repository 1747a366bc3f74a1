"""`sandboxd check`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sandboxd.base.caller_environment import SECRETS_TO_SEND, to_send
from sandboxd.base.errors import ConfigError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._config import load_config
from sandboxd.cli._options import Json, Project
from sandboxd.cli._output import counted, print_json
from sandboxd.cli._trust import trust_service
from sandboxd.client.requests import caller
from sandboxd.gate.tool_checks import Finding
from sandboxd.rpc.v1.trust_pb2 import ReviewRequest

app = typer.Typer()


@app.command()
def check(
    file: Annotated[
        Path | None,
        typer.Argument(help="A config to check in place of yours. Nothing is started for it."),
    ] = None,
    ceiling: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Try this ceiling in place of the administrator's."),
    ] = None,
    project: Project = None,
    start: Annotated[
        bool, typer.Option(help="Start the servers, to review the tools that they offer.")
    ] = True,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
    as_json: Json = False,
) -> None:
    """Check the config, and review the tools that it offers. Exits with 1 on an error."""
    from sandboxd.admin import config_review
    from sandboxd.servers.recipe_files import by_name

    path, who, figures = file or Dirs.find().config, caller(None, project), {}
    try:
        config = load_config(file)
        by_name(Dirs.find().config_dir)
        findings = list(
            config_review.of_settings(config, os.path.realpath(who.project or "/"), ceiling)
        )
    except ConfigError as error:
        if not as_json:
            raise
        findings = [Finding("config", str(path), line) for line in str(error).splitlines()]
    else:
        if start and not file:
            secrets = (one for s in config.settings.servers.values() for one in s.secrets.values())
            names = {secret.env for secret in secrets if secret.env} & os.environ.keys()
            who.environment.update(to_send({**os.environ, SECRETS_TO_SEND: " ".join(names)}))
            with trust_service() as service:
                response = service.Review(ReviewRequest(caller=who))
            findings += [Finding(one.kind, one.subject, one.message) for one in response.findings]
            figures = {"tools": response.tools, "tokens": response.tokens}
        else:
            findings += config_review.of_commands(config)
    imported = set() if file else config_review.imported_servers()
    levels = {one: level for one in findings if (level := config_review.level(one, imported))}
    errors, warnings = (list(levels.values()).count(level) for level in ("error", "warning"))
    failed = bool(errors or (strict and warnings))
    if as_json:
        listed = [{"level": level, **vars(one)} for one, level in levels.items()]
        print_json({"ok": not failed, "config": str(path), **figures, "findings": listed})
    else:
        for one, level in levels.items():
            print(printable(": ".join(filter(None, (level, one.subject, one.message)))))
        if figures:
            tools = counted(figures["tools"], "tool")
            print(f"{tools}, whose definitions cost about {figures['tokens']:,} tokens.")
        name = path if path.exists() else f"{path} does not exist; the built-in config"
        counts = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}"
        print(printable(f"{name}: {counts}."))
    raise typer.Exit(failed)
