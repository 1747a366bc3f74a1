"""The part of `sandboxd check` that needs to know what the servers offer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from sandboxd.base.errors import SandboxdError
from sandboxd.call import annotations
from sandboxd.call.request import Caller
from sandboxd.call.tool import Tool
from sandboxd.config.config import Config
from sandboxd.daemon.daemon import Daemon
from sandboxd.gate import tool_checks
from sandboxd.gate.authorization import subject_of
from sandboxd.gate.tool_checks import Finding, Offer
from sandboxd.parsing.suggestions import suggest
from sandboxd.policy.subjects import Subject, covers
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.listing import LIST_PROMPTS, LIST_TOOLS


async def review(
    daemon: Daemon, snapshot: ConfigSnapshot, caller: Caller
) -> tuple[list[Finding], int, int]:
    """The findings, how many tools there are, and the tokens that they cost."""
    config = snapshot.config
    await daemon.catalog.search(snapshot, caller, LIST_TOOLS)  # starts all servers side by side
    changed = {}
    for server in config.settings.servers:
        with suppress(SandboxdError):  # the listing says what is wrong
            offered = await daemon.catalog.definitions(snapshot, caller, server)
            changed[server] = await daemon.gate.pins.changed(config, caller, server, offered)
    listing = await daemon.catalog.search(snapshot, caller, LIST_TOOLS)
    findings = [Finding("unavailable", "", problem) for problem in listing.problems]
    for server in filter(changed.get, changed):
        message = f"differs from its pins; see `sandboxd pins diff {server}`"
        findings.append(Finding("changed", f"servers.{server}", message))
    offers = [
        Offer(tool.name, _own_name(tool), tool.server, tool.definition) for tool in listing.tools
    ]
    subjects = [subject_of(tool, "tool", caller) for tool in listing.tools]
    findings += tool_checks.review(offers, listing.instructions)
    findings += _unheld_claims(listing.tools, subjects)
    findings += _unknown_arguments(config, listing.tools, subjects)
    enabled = {name for name, one in config.settings.servers.items() if one.enabled}
    if enabled <= changed.keys() and not listing.problems:  # or a name may be an absent server's
        prompts = (await daemon.catalog.search(snapshot, caller, LIST_PROMPTS)).tools
        findings += _idle_rules(
            config, subjects + [subject_of(p, "prompt", caller) for p in prompts]
        )
    return findings, len(offers), tool_checks.tokens(offers, listing.instructions)


def _own_name(tool: Tool) -> str:
    return tool.own_name if tool.server else tool.name


def _unheld_claims(tools: Sequence[Tool], subjects: Sequence[Subject]) -> Iterator[Finding]:
    unheld: dict[str | None, list[str]] = {}
    for tool, subject in zip(tools, subjects, strict=True):
        claimed = annotations.claims_read_only(tool.definition, tool.settings.labels)
        if claimed and not subject.read_only:
            unheld.setdefault(tool.server, []).append(tool.name)
    for server, names in unheld.items():
        message = (
            'under lifetime = "connection" its tools share one sandbox, which can write, so the '
            f"claim to only read is not enforced for {', '.join(names)}"
        )
        yield Finding("unenforced_read_only", f"servers.{server}", message)


def _unknown_arguments(
    config: Config, tools: Sequence[Tool], subjects: Sequence[Subject]
) -> Iterator[Finding]:
    """A misspelt name under `sensitive`, or in a rule, would otherwise go unnoticed."""
    uses: dict[tuple[str, str], set[str]] = {}
    for tool, subject in zip(tools, subjects, strict=True):
        table = f"servers.{tool.server}" if tool.server else f"tools.{tool.name}"
        settings = tool.settings
        named = [(f"{table}: sensitive", path) for path in settings.sensitive]
        named += [(f"{tool.name}: idempotency", name) for name in settings.idempotency.arguments]
        for client, one in config.settings.clients.items():
            for rule in (*one.ask, *one.deny):
                if rule.argument and covers(rule.tool, subject, in_doubt=True):
                    named.append((f"clients.{client}: {rule.tool}", rule.argument))
        for use in named:
            uses.setdefault(use, set()).update(subject.parameters)
    for (where, path), known in uses.items():
        if not known & {path, name := path.partition(".")[0]}:
            message = f"there is no argument {name!r}{suggest(name, known)}"
            yield Finding("unknown_argument", where, message)


def _idle_rules(config: Config, subjects: Sequence[Subject]) -> Iterator[Finding]:
    names = {s.name for s in subjects} | {f"server:{name}" for name in config.settings.servers}
    for client, settings in config.settings.clients.items():
        for pattern in (*settings.allow, *(rule.tool for rule in (*settings.ask, *settings.deny))):
            # Resources need not be listed to exist, and a class may well be empty.
            if pattern in names or pattern[0] == "@" or pattern.startswith("resource:"):
                continue
            if "/" not in pattern and not any(covers(pattern, s, in_doubt=True) for s in subjects):
                message = f"{pattern!r} matches nothing{suggest(pattern, names)}"
                yield Finding("idle_rule", f"clients.{client}", message)
