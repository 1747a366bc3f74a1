"""Lets an answer stand for a server's tool that asks only because it may be destructive."""

import hashlib

from sandboxd.call.request import Call
from sandboxd.config.saving import Edit
from sandboxd.config.sections.clients import DEFAULT
from sandboxd.config.sections.rules import first_match
from sandboxd.gate import access
from sandboxd.gate.authorization import Authorization, rule_arguments


def tool_edit(call: Call, authz: Authorization) -> Edit | None:
    """What "always" would write. None if a rule wants an answer for each call."""
    tool, subject, snapshot = authz.tool, authz.subject, call.snapshot
    settings = access.settings_of(snapshot.config.settings.clients, call.caller.client)
    explicit = [rule for rule in settings.ask if rule.argument or rule.tool != "@destructive"]
    if first_match([*explicit, *snapshot.ceiling.ask], subject, rule_arguments(call)):
        return None
    if not snapshot.ceiling.settings.trust.remember:
        return None
    if not (tool.server and tool.is_defined and subject.kind == "tool"):
        return None
    definition = f"{tool.server}\0{tool.offered.get(tool.pin)}".encode(errors="surrogatepass")
    key = ("clients", call.caller.client or DEFAULT, "approved", subject.name)
    return Edit(key, hashlib.sha256(definition).hexdigest()[:32], in_list=False)


def is_remembered(call: Call, edit: Edit) -> bool:
    settings = access.settings_of(call.snapshot.config.settings.clients, call.caller.client)
    connection = call.caller.connection
    return settings.approved.get(edit.key[-1]) == edit.value or bool(
        connection and edit in connection.state
    )
