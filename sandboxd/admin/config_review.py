"""What `sandboxd check` finds in a config without the daemon, and how much each finding counts."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sandboxd.admin.importing.journal import Journal
from sandboxd.base.errors import DeniedError, RequestError
from sandboxd.base.paths import Dirs
from sandboxd.config import system_config
from sandboxd.config.config import BUILT_IN, Config
from sandboxd.gate.tool_checks import Finding, Offer, review

# Something that the config asks for is not on offer. Every other finding is a warning.
_ERRORS = ("config", "ceiling", "unavailable")
# Of an imported server, these are only notes: it was no different before the import.
_AS_BEFORE = ("look_alike", "many_tools", "many_tokens", "secret", "unenforced_read_only")


def imported_servers() -> set[str]:
    return {name for record in Journal(Dirs.find()).records().values() for name in record.servers}


def level(finding: Finding, imported: Collection[str]) -> str | None:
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


def of_settings(config: Config, project: str, ceiling: Path | None) -> Iterator[Finding]:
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


def _uses(config: Config) -> Iterator[tuple[str, str, dict[str, object]]]:
    """The user's profiles, and then each tool or server that adds to one."""
    for name in config.profile_names:
        if any(layer.document.source != BUILT_IN for layer in config.layers(name)):
            yield f"profiles.{name}", name, {}
    for section, tables in (("tools", config.tools), ("servers", config.settings.servers)):
        for name, settings in tables.items():
            # A remote server's secrets stay in the daemon, so they need no `hosts`.
            if settings.layer and settings.enabled and not getattr(settings, "url", None):
                yield f"{section}.{name}", settings.profile, dict(settings.layer)


def of_commands(config: Config) -> Iterator[Finding]:
    offers = [
        Offer(name, name, None, {"description": one.description, "inputSchema": one.input_schema})
        for name, one in config.tools.items()
    ]
    return review(offers, {})
