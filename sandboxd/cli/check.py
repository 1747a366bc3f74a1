"""`sandboxd check`."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandboxd.base.caller_environment import SECRETS_TO_SEND, to_send
from sandboxd.base.errors import ConfigError, DeniedError, RequestError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._config import load_config
from sandboxd.cli._options import Json, Project
from sandboxd.cli._output import counted, print_json
from sandboxd.cli._trust import trust_service
from sandboxd.client.requests import caller
from sandboxd.gate.tool_checks import Finding, Offer, review
from sandboxd.rpc.v1.trust_pb2 import ReviewRequest

if TYPE_CHECKING:
    from sandboxd.config.config import Config

app = typer.Typer()

# Something that the config asks for is not on offer. Every other finding is a warning.
_ERRORS = ("config", "ceiling", "unavailable")
# Of an imported server, these are only notes: it was no different before the import.
_AS_BEFORE = ("look_alike", "many_tools", "many_tokens", "secret", "unenforced_read_only")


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
    from sandboxd.servers.recipe_files import by_name

    path, who, figures = file or Dirs.find().config, caller(None, project), {}
    try:
        config = load_config(file)
        by_name(Dirs.find().config_dir)
        findings = list(_review(config, os.path.realpath(who.project or "/"), ceiling))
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
            findings += _review_commands(config)
    imported = set() if file else _imported()
    levels = {one: level for one in findings if (level := _level(one, imported))}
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


def _imported() -> set[str]:
    from sandboxd.admin.importing.journal import Journal

    return {name for record in Journal(Dirs.find()).records().values() for name in record.servers}


def _level(finding: Finding, imported: Collection[str]) -> str | None:
    """None for what does not apply."""
    if finding.kind in _ERRORS:
        return "error"
    own, other = (
        re.findall(r"(?:^| of )servers\.(\S+)$", text)
        for text in (finding.subject, finding.message)
    )
    is_imported = any(name in imported for name in own + other)
    if finding.kind == "look_alike" and is_imported and own != other:
        return None  # an imported server is offered alone, through its own entry
    is_imported |= finding.kind == "many_tokens" and bool(imported)
    return "note" if is_imported and finding.kind in _AS_BEFORE else "warning"


def _review(config: "Config", project: str, ceiling: Path | None) -> Iterator[Finding]:
    from sandboxd.config import system_config

    home = os.path.realpath(Path.home())
    try:
        for line in system_config.review(config, home, project, ceiling):
            yield Finding("ceiling", "", line)
        for line in system_config.overridden(system_config.load_ceiling(ceiling), config):
            yield Finding("overridden", "", line)
    except DeniedError as error:
        yield Finding("ceiling", "", str(error))
    said = set()
    for subject, name, layer in _uses(config):
        with suppress(RequestError):  # as when this is run from no project
            profile = config.profile(name, home=home, project=project, extra=layer)
            missing = [
                ("missing_path", f"grants {path}, which does not exist")
                for path in (*profile.read, *profile.write, *profile.overlay)
                if not os.path.exists(path)
            ]
            for kind, message in missing + [("secret", w) for w in profile.network.warnings()]:
                if not layer or (name, message) not in said:
                    yield Finding(kind, subject, message)
                if not layer:
                    said.add((name, message))


def _uses(config: "Config") -> Iterator[tuple[str, str, dict[str, object]]]:
    """The user's profiles, and then each tool or server that adds to one."""
    from sandboxd.config.config import BUILT_IN

    for name in config.profile_names:
        if any(layer.document.source != BUILT_IN for layer in config.layers(name)):
            yield f"profiles.{name}", name, {}
    for section, tables in (("tools", config.tools), ("servers", config.settings.servers)):
        for name, settings in tables.items():
            # A remote server's secrets stay in the daemon, so they need no `hosts`.
            if settings.layer and settings.enabled and not getattr(settings, "url", None):
                yield f"{section}.{name}", settings.profile, dict(settings.layer)


def _review_commands(config: "Config") -> Iterator[Finding]:
    offers = [
        Offer(name, name, None, {"description": one.description, "inputSchema": one.input_schema})
        for name, one in config.tools.items()
    ]
    return review(offers, {})
