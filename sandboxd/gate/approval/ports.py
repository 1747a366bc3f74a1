"""Asks about a port on which no connection can wait, as the sandbox was built without it.

The question comes after the call has failed, and a yes opens the port for its repeat.
"""

from dataclasses import replace

from sandboxd.base.report import Denial, DenialKind
from sandboxd.call.request import Call
from sandboxd.call.result import Result
from sandboxd.config.saving import profile_edit
from sandboxd.config.sections.network import MAX_PORTS
from sandboxd.gate.approval import afterwards
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.authorization import Authorization
from sandboxd.gate.record import AuditEntry
from sandboxd.parsing.addresses import is_link_local, parse_address
from sandboxd.parsing.hostnames import endpoint, split_port
from sandboxd.policy import advice
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.registries import Endpoint


async def with_allowed_ports(
    call: Call, authz: Authorization, approvals: Approvals
) -> Authorization:
    """Uses up the answers that earlier calls have asked for."""
    profile, connection = authz.require_allowed(), call.caller.connection
    if not profile.network.asks:
        return authz
    owner = _owner(call, authz)
    lasting: set[Endpoint] = connection.state.setdefault(owner, set()) if connection else set()
    allowed = set(lasting)
    for request in approvals.answered():
        match request.binding:
            case (whose, str(hostname), int(port)) if whose == owner:
                answer = await approvals.obtain(call, request)
                allowed |= {(hostname, port)} if answer is not Answer.NO else set()
                lasting |= {(hostname, port)} if answer is Answer.CONNECTION else set()
    network = profile.network
    for hostname, port in sorted(allowed):
        network = _widened(call, network, hostname, port) or network
    return replace(authz, profile=replace(profile, network=network)) if allowed else authz


async def ask_about_ports(
    call: Call, authz: Authorization, record: AuditEntry, approvals: Approvals, result: Result
) -> Result:
    """About the first endpoint that a failed call was refused."""
    profile = authz.require_allowed()
    for denial in afterwards.causes(result) if profile.network.asks else ():
        if (at := _endpoint(denial)) and _widened(call, profile.network, *at):
            return await afterwards.ask(
                call, approvals, _request(call, authz, record, at), result, denial
            )
    return result


def _owner(call: Call, authz: Authorization) -> tuple[str | None, ...]:
    caller, name = call.caller, authz.require_allowed().name
    connection = caller.connection.id if caller.connection else None
    return "ports", caller.client, caller.project, name, authz.tool.server, connection


def _endpoint(denial: Denial) -> Endpoint | None:
    key, entry = advice.parse(denial.hint) or ("", "")
    if denial.kind is not DenialKind.NETWORK or key != "network" or entry != denial.target:
        return None
    try:
        hostname, port = split_port(entry)
    except ValueError:  # a tool can dial port 0, which no profile can list
        return None
    address = parse_address(hostname)
    return (hostname, port) if port and not (address and is_link_local(address)) else None


def _widened(call: Call, network: NetworkPolicy, hostname: str, port: int) -> NetworkPolicy | None:
    wider = network.allowing(hostname, port)
    is_refused = len(wider.ports) > MAX_PORTS or call.snapshot.ceiling.network_refusal(wider)
    return None if is_refused else wider


def _request(call: Call, authz: Authorization, record: AuditEntry, at: Endpoint) -> Request:
    profile, config, entry = authz.require_allowed(), call.snapshot.config, endpoint(*at)
    edit = profile_edit(config, profile.name, "network", entry)
    action = f"connect to {record.redact(entry)}"
    reason = f"{authz.subject.name} {afterwards.REASON}"
    return Request.about(record, (_owner(call, authz), *at), action, reason, edits=[edit])
