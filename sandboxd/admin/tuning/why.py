"""Answers `profile why` for a path, hostname or syscall, by asking the code that enforces it."""

import os
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.base.paths import Dirs
from sandboxd.config.config import Config
from sandboxd.config.toml_writer import config_path, toml_value
from sandboxd.parsing.hostnames import canonical_hostname, endpoint, split_port
from sandboxd.parsing.request_rules import normalise_path
from sandboxd.parsing.suggestions import suggest
from sandboxd.policy.auto_run import is_auto_run
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.profile import Profile
from sandboxd.policy.syscalls import REASONS, SYSCALL_NAMES
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.mounts.base_system import SCRATCH_SPACES
from sandboxd.sandbox.mounts.grants import RESERVED
from sandboxd.sandbox.mounts.plan import plan_mounts
from sandboxd.sandbox.repository import with_repository
from sandboxd.sandbox.spec import Spec, variables_for
from sandboxd.sandbox.syscalls.seccomp import policy_of

_GRANTS = ["overlay", "write", "read"]  # on the same path, the first wins
_WORDS = {"read": "read-only", "write": "writable", "device": "writable", "overlay": "overlaid"}


@dataclass(frozen=True)
class Answer:
    kind: str  # as in a Denial
    target: str
    allowed: bool
    access: str  # in a word or two
    reason: str
    setting: tuple[tuple[str, ...], str] | None = None  # the key and the entry that decided


def of_path(profile: Profile, path: str, config: Config, dirs: Dirs) -> Answer:
    protected = (snapshot := ConfigSnapshot.of(dirs, config)).protected
    profile = with_repository(profile, snapshot)
    variables = variables_for(profile, tuple(os.environ.items()))
    spec = Spec(snapshot, profile, "sh", os.environ.get("PATH", ""), environment=variables)
    mount_plan = plan_mounts(
        spec, dirs, protected, {}, host_programs=profile.backend != "container", dry_run=True
    )
    real = os.path.realpath(path)
    entry = mount_plan.table.at(real)
    own = real in mount_plan.files or any(is_within(real, one) for one in RESERVED)
    if entry is None and (own or real in SCRATCH_SPACES):
        return Answer("file", real, False, "not the machine's", "the sandbox has its own")
    line = toml_value([config_path(real, protected.home)])
    if entry is None:
        reason = f"nothing grants it; to allow it, set read = {line} in the profile"
        return Answer("file", real, False, "hidden", reason)
    reason = f"it is {entry.why}" if entry.target == real else f"{entry.target} is {entry.why}"
    access = _WORDS.get(entry.access, "hidden")
    # Anything else that is read-only is a guard or a runtime, which no key of the profile names.
    is_grant = entry.granted or entry.access == "write"
    keys = ["deny_paths"] if access == "hidden" else _GRANTS if is_grant else []
    covering = [
        ((key,), one)
        for key in keys
        for one in getattr(profile, key)
        if is_within(real, os.path.realpath(one))
    ]
    setting = max(covering, key=lambda found: len(os.path.realpath(found[1])), default=None)
    grant = max((one for one in mount_plan.supervision.grants if is_within(real, one)), default="")
    if grant and access == "writable" and is_auto_run(real) and not is_auto_run(grant):
        access, reason = "held for review", f"{reason}, but programs outside the sandbox run it"
    return Answer("file", real, access != "hidden", access, reason, setting)


def of_hostname(policy: NetworkPolicy, text: str, method: str) -> Answer:
    """Answers for a hostname, `hostname:port` or URL, without a DNS lookup."""
    try:
        url = urlsplit(text) if "://" in text else None
        name, port = (url.hostname or "", url.port) if url else split_port(text)
        hostname = canonical_hostname(name)
        port = port or (80 if url and url.scheme in ("http", "ws") else 443)
        path = normalise_path(url.path or "/") if url else ""
    except ValueError as error:
        raise RequestError(f"cannot read {text!r}: {error}") from None
    verdicts = [
        policy.decide_address(hostname, port, one) for one in policy.fixed_addresses(hostname)
    ]
    verdict = max(verdicts, key=lambda one: one.allowed, default=policy.decide(hostname, port))
    limit = policy.request_limit(hostname, port)
    if verdict.allowed and limit and url:
        verdict = policy.decide_request(hostname, port, method.upper(), path)
    elif verdict.allowed and limit:
        verdict = replace(verdict, reason=f"`network` lists it, but only for {limit}")
    reason = verdict.reason
    if verdict.rule and verdict.rule not in reason:
        reason += f": {verdict.rule}"
    if verdict.allowed and (secrets := policy.secrets_for(hostname, port)):
        reason += f"; it is sent {', '.join(secret.name for secret in secrets)}"

    target = f"{method.upper()} " * bool(url) + endpoint(hostname, port) + path
    access = "allowed" if verdict.allowed else "refused"
    return Answer("network", target, verdict.allowed, access, reason, verdict.setting)


def of_syscall(profile: Profile, name: str) -> Answer:
    if name not in SYSCALL_NAMES:
        raise RequestError(f"unknown syscall {name!r}{suggest(name, SYSCALL_NAMES)}")
    policy = policy_of(profile)
    rules = [rule for rule in policy.rules() if rule.name == name]
    key = "deny" if name in policy.deny else "allow"
    setting = ("syscalls", key), name
    if name in policy.absent():
        return Answer("syscall", name, False, "absent (ENOSYS)", policy.advice(name))
    if not rules:
        return Answer("syscall", name, False, "refused", policy.advice(name), setting)
    if all(rule.matches for rule in rules):
        return Answer("syscall", name, True, "allowed in part", policy.advice(name))
    standard = f"it is on the standard list, under: {REASONS[name]}"
    reason = "syscalls.allow lists it" if name in policy.allow else standard
    return Answer("syscall", name, True, "allowed", reason, setting)
