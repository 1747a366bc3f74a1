"""What one profile reaches that another does not. `profile diff` and the ceiling rest on it.

Rules overlap in many ways, so they are not compared. Each path and host where an answer can
change is put to both profiles instead.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import PurePosixPath
from typing import Any

from sandboxd.parsing.addresses import Address, parse_address
from sandboxd.parsing.hostnames import WEB_PORTS, HostnameRule, endpoint
from sandboxd.policy import deny_patterns, secret_files
from sandboxd.policy.auto_run import is_auto_run
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.profile import PATH_LISTS, Profile, format_limit
from sandboxd.policy.secrets import Secret
from sandboxd.policy.sensitive_paths import credential_store, private_entry

# Placeholders, so that a profile reads the same on every machine.
HOME, PROJECT = "/<home>", "/<project>"
# From least to most. A path is hidden unless one of them says otherwise.
ACCESS = ("deny_paths", "read", "overlay", "write")
SWITCHES = (
    "toolchains",
    "git_identity",
    "cache",
    "repository",
    "ssh_agent",
    "gpg_agent",
    "write_auto_run",
    "show_secrets",
)
# Where a name might resolve to, besides what the profiles spell out: one public, one internal.
_ANY_ADDRESSES = ("1.0.0.0", "10.0.0.0")


@dataclass(frozen=True)
class ExtraAccess:
    """One thing that a profile allows beyond a bound. `what` completes "The profile ..."."""

    key: tuple[str, ...]
    what: str


def with_real_paths(profile: Profile, real: Callable[[str], str]) -> Profile:
    paths: dict[str, Any] = {key: tuple(map(real, getattr(profile, key))) for key in PATH_LISTS}
    return replace(profile, **paths)


def with_added(profile: Profile, added: Mapping[str, list[Any]]) -> Profile:
    """With the grants that an audit entry lists under `added`."""
    if not added:
        return profile
    rules = (HostnameRule.parse(text, WEB_PORTS) for text in added.get("network", ()))
    return replace(
        profile,
        read=(*profile.read, *added.get("read", ())),
        write=(*profile.write, *added.get("write", ())),
        publish=(*profile.publish, *((one[0], one[1]) for one in added.get("publish", ()))),
        network=replace(profile.network, allow=(*profile.network.allow, *rules)),
    )


def grants_of(profile: Profile) -> dict[str, Any]:
    """Its grants and limits, as the audit record keeps them. Build it with HOME and PROJECT."""
    paths = {
        key: [as_written(path) for path in getattr(profile, key)]
        for key in ("read", "write", "overlay")
    }
    network = [str(rule) for rule in profile.network.allow]
    secrets = {one.name: list(map(str, one.hosts)) for one in profile.network.secrets if one.hosts}
    found = paths | {"network": network, "secrets": secrets, "limits": asdict(profile.limits)}
    return {key: value for key, value in found.items() if value}


def as_written(text: str) -> str:
    return text.replace(HOME, "~").replace(PROJECT, "{project}")


def excess(
    profile: Profile, bound: Profile, home: str, *, ceiling: bool = False
) -> list[ExtraAccess]:
    """What `profile` allows beyond `bound`. With `ceiling`, home includes its dot-entries."""
    found = [
        *_paths(profile, bound, home, ceiling),
        *network_excess(profile.network, bound.network),
    ]
    if not ceiling:  # which bounds each host that these lead to
        if profile.network.asks > bound.network.asks:
            found.append(ExtraAccess(("ask_network",), "has ask_network = true"))
        if profile.network.wants_registries > bound.network.wants_registries:
            found.append(ExtraAccess(("network",), 'has network = ["@registries"]'))
    for outside, inside in sorted(set(profile.publish) - set(bound.publish)):
        found.append(ExtraAccess(("publish",), f"publishes its port {inside} as {outside}"))
    for name in sorted(profile.allow_syscalls - bound.allow_syscalls):
        found.append(ExtraAccess(("syscalls", "allow"), f"allows the syscall {name}"))
    for name in sorted(bound.deny_syscalls - profile.deny_syscalls):
        found.append(ExtraAccess(("syscalls", "deny"), f"does not deny the syscall {name}"))
    for name, value in asdict(profile.limits).items():
        most = getattr(bound.limits, name)
        if most is not None and (value is None or value > most):
            what = (
                f"has limits.{name} above {format_limit(name, most)} ({format_limit(name, value)})"
            )
            found.append(ExtraAccess(("limits", name), what))
    for name in SWITCHES:
        if getattr(profile, name) > getattr(bound, name):
            found.append(ExtraAccess((name,), f"has {name} = true"))
    return list(dict.fromkeys(found))


def access(profile: Profile, path: str, home: str, ceiling: bool = False) -> str | None:
    """The key of ACCESS that applies to a path: a denial, or else the nearest grant.

    As in a sandbox, a broad grant falls short of private files and of what the host executes.
    """
    lineage = [path, *map(str, PurePosixPath(path).parents)]
    if set(lineage) & set(profile.deny_paths):
        return "deny_paths"
    for step, key in product(lineage, ("overlay", "write", "read")):
        if step in getattr(profile, key):
            if credential_store(path, home) != credential_store(step, home):
                return None
            if not ceiling and private_entry(path, home) != private_entry(step, home):
                return None
            guarded = key == "write" and is_auto_run(path) and not is_auto_run(step)
            return "read" if guarded and not profile.write_auto_run else key
    return None


def _paths(profile: Profile, bound: Profile, home: str, ceiling: bool) -> Iterator[ExtraAccess]:
    verbs = {"read": "reads", "overlay": "overlays", "write": "writes"}
    for path in sorted({p for one in (profile, bound) for k in ACCESS for p in getattr(one, k)}):
        ours, theirs = access(profile, path, home), access(bound, path, home, ceiling)
        if ours and ACCESS.index(ours) > ACCESS.index(theirs or "deny_paths"):
            yield ExtraAccess(
                (theirs if theirs == "deny_paths" else ours,), f"{verbs[ours]} {path}"
            )
    for pattern in deny_patterns.lifted(profile.deny_patterns, bound.deny_patterns):
        yield ExtraAccess(("deny_paths",), f"does not deny {str(pattern).removeprefix('!')}")
    if not (ceiling or bound.show_secrets):  # naming a secret is what shows it
        for key in verbs:
            for path in set(getattr(profile, key)) - {*bound.read, *bound.write}:
                if secret_files.kind_of(PurePosixPath(path).name):
                    yield ExtraAccess((key,), f"{verbs[key]} {path}")
    within_reach = replace(bound, read=bound.read + bound.inputs)
    for path in profile.inputs:
        if access(within_reach, path, home, ceiling) in (None, "deny_paths"):
            yield ExtraAccess(("inputs",), f"takes input files from {path}")


@lru_cache(maxsize=256)
def network_excess(policy: NetworkPolicy, bound: NetworkPolicy) -> tuple[ExtraAccess, ...]:
    rules = [
        rule
        for one in (policy, bound)
        for rule in (*one.allow, *one.deny, *one.internal, *(r.hosts for r in one.requests))
    ]
    hosts = {hostname for rule in rules for hostname in _edges(rule)} | dict(policy.resolve).keys()
    addresses = [a for text in (*_ANY_ADDRESSES, *hosts) if (a := parse_address(text))]
    found = [
        one
        for hostname, port in product(sorted(hosts), policy.ports)
        for one in _endpoint(policy, bound, hostname, port, addresses)
    ]
    for rule in policy.allow:
        # A range can have public ends, which `*` allows, and internal addresses inside.
        if any(block.num_addresses > 1 for block in rule.ranges):
            spelt = [other for other in bound.allow if other.ranges]
            for port in rule.ports or ():
                if not any(other.covers(replace(rule, ports=(port,))) for other in spelt):
                    found.append(ExtraAccess(("network",), f'has network = ["{rule}"]'))
    for secret in policy.secrets:
        if not any(_covers(other, secret) for other in bound.secrets):
            goes = ", ".join(map(str, secret.hosts)) or (
                "the tool itself" if secret.is_exposed else "the hosts that the user confirms"
            )
            source = f"{secret.source} {' '.join(secret.reference)}"
            found.append(
                ExtraAccess(("secrets",), f"gives {secret.name}, from {source}, to {goes}")
            )
    for path in sorted({*policy.authorities} - {*bound.authorities}):
        found.append(ExtraAccess(("authorities",), f"trusts the authority {path}"))
    return tuple(found)


def _edges(rule: HostnameRule) -> Iterator[str]:
    """Sample hostnames at the edges of a rule. A wildcard serves as its own sample."""
    if "/" not in rule.pattern:
        yield rule.pattern
    for block in rule.ranges:
        yield str(block[0])
        if int(block[-1]) < 2**block.max_prefixlen - 1:
            yield str(block[-1] + 1)


def _endpoint(
    policy: NetworkPolicy, bound: NetworkPolicy, hostname: str, port: int, addresses: list[Address]
) -> Iterator[ExtraAccess]:
    ours, theirs = policy.decide(hostname, port), bound.decide(hostname, port)
    if not ours.allowed:
        return
    if not theirs.allowed:
        if theirs.rule:
            yield ExtraAccess(("deny_network",), f"lacks {theirs.rule}")
        else:
            yield ExtraAccess(("network",), f"has {ours.rule}")
        return
    fixed = policy.fixed_addresses(hostname)
    if fixed != bound.fixed_addresses(hostname):
        for address in fixed:
            if not bound.decide(str(address), port).allowed:
                yield ExtraAccess(("resolve",), f"resolves {hostname} to {address}")
    for address in fixed or addresses:
        refusal = bound.decide_address(hostname, port, address)
        if not refusal.allowed and policy.decide_address(hostname, port, address).allowed:
            if refusal.rule:
                yield ExtraAccess(("deny_network",), f"lacks {refusal.rule}")
            elif not fixed and any(rule.matches(hostname, port) for rule in policy.internal):
                yield ExtraAccess(("internal_hosts",), f"lets {hostname} be at an internal address")
    if most := bound.request_limit(hostname, port):
        limit = policy.request_limit(hostname, port)
        if limit is None:
            yield ExtraAccess(("requests",), f"lacks {most}")
        for rule in limit.rules if limit else ():
            if not any(other.covers(rule) for other in most.rules):
                target = endpoint(hostname, None if port in WEB_PORTS else port)
                yield ExtraAccess(("requests",), f"may send {json.dumps(str(rule))} to {target}")


def _covers(bound: Secret, secret: Secret) -> bool:
    if replace(bound, hosts=secret.hosts, plain_http=secret.plain_http) != secret:
        return False
    if bound.is_exposed:  # the tool held the value itself
        return True
    covered = all(any(rule.covers(hostname) for rule in bound.hosts) for hostname in secret.hosts)
    return not secret.is_exposed and covered and secret.plain_http <= bound.plain_http
