"""Compares the keys of two configs that are not part of a profile. Every key has a rule here."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel

from sandboxd.base.pathnames import is_within
from sandboxd.config.config import ConfigSettings
from sandboxd.config.floors import CGROUPS, COMBINATIONS
from sandboxd.config.sections.clients import DEFAULT, ClientSettings
from sandboxd.config.sections.gate import GateSettings
from sandboxd.config.sections.servers import ServerSettings, ServerToolSettings
from sandboxd.config.toml_writer import toml_value
from sandboxd.parsing.hostnames import HostnameRule
from sandboxd.parsing.units import format_duration, format_size

Direction = Literal["wider", "narrower", "changed"]
Found = Iterator[tuple[Direction, str]]
Comparison = Callable[[Any, Any], Found]


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return toml_value(value) if isinstance(value, str | int | float | list) else str(value)


def _ranked(rank: Callable[[Any], float], show: Callable[[Any], str] = _shown) -> Comparison:
    """A higher rank is wider."""

    def compare(old: Any, new: Any) -> Found:
        if rank(old) != rank(new):
            yield (
                "wider" if rank(new) > rank(old) else "narrower",
                f"from {show(old)} to {show(new)}",
            )

    return compare


def _order(*narrowest_first: object) -> Comparison:
    return _ranked(narrowest_first.index)


def _listed(
    added: Direction, covers: Callable[[Any, Any], bool] = lambda a, b: bool(a == b)
) -> Comparison:
    """`added` is what a new entry makes it. One that another `covers` changes nothing."""
    removed: Direction = "narrower" if added == "wider" else "wider"

    def compare(old: Any, new: Any) -> Found:
        for direction, verb, ours, theirs in (
            (added, "now", new, old),
            (removed, "no longer", old, new),
        ):
            for entry in ours:
                if not any(covers(other, entry) for other in theirs):
                    yield direction, f"{verb} has {_shown(entry)}"

    return compare


def _replaced(direction: Direction, *, quiet: bool = False) -> Comparison:
    """For a value with no order. `quiet`: it may hold a credential, or be long."""

    def compare(_: Any, new: Any) -> Found:
        yield direction, "is different" if quiet else f"is {_shown(new)}"

    return compare


def _pattern_covers(wide: str, narrow: str) -> bool:
    """Never true in doubt: only a plain `*` is understood within `wide`."""
    is_plain = not set(wide) & set("?[") and narrow[0] != "@"
    same_kind = wide.partition(":")[0] == narrow.partition(":")[0] or ":" not in narrow
    return wide in ("*", narrow) or (is_plain and same_kind and fnmatchcase(narrow, wide))


def _rule_covers(wide: Any, narrow: Any) -> bool:
    if wide.argument and wide.model_copy(update={"tool": narrow.tool}) != narrow:
        conditions = wide.argument, wide.matches, wide.unless
        if conditions != (narrow.argument, narrow.matches, narrow.unless):
            return False
        above = narrow.above is None or (wide.above is not None and wide.above <= narrow.above)
        below = narrow.below is None or (wide.below is not None and wide.below >= narrow.below)
        if not (above and below):
            return False
    return _pattern_covers(wide.tool, narrow.tool)


def _host_covers(wide: str, narrow: str) -> bool:
    return HostnameRule.parse(wide).covers(HostnameRule.parse(narrow))


def _rate(old: Any, new: Any) -> Found:
    """A longer window allows a greater burst at the same average."""
    for direction, a, b in (("wider", old, new), ("narrower", new, old)):
        if a and (not b or b.calls > a.calls or b.calls / b.seconds > a.calls / a.seconds):
            yield direction, f"from {_shown(old)} to {_shown(new)}"  # type: ignore[misc]


def _projects(old: Any, new: Any) -> Found:
    return _listed("wider", lambda a, b: a == "/" or is_within(b, a))(old or ["/"], new or ["/"])


def _approved(old: Any, new: Any) -> Found:
    yield from (("wider", f"now has {name}") for name in new if old.get(name) != new[name])
    yield from (("narrower", f"no longer has {name}") for name in old if name not in new)


def _destination(old: Any, new: Any) -> Found:
    """Losing an export hides calls, and a new one sends the record somewhere new."""
    yield "wider" if old else "changed", f"from {_shown(old)} to {_shown(new)}"


def _read_only(old: Any, new: Any) -> Found:
    """Either way something widens: `@read_only` covers it, or it gets its write grants back."""
    yield "wider", f"from {_shown(old)} to {_shown(new)}"


def _harmless(old: Any, new: Any) -> Found:
    yield from ()


def _as_profile(old: Any, new: Any) -> Found:
    """It is part of the effective profile, which is compared by what that reaches."""
    yield from ()


_ON_WIDENS, _CHANGED = _ranked(bool), _replaced("changed")
_QUIETLY_CHANGED, _QUIETLY_WIDER = _replaced("changed", quiet=True), _replaced("wider", quiet=True)
_LONGER_WIDENS = _ranked(float, format_duration)
_SHORTER_WIDENS = _ranked(lambda seconds: -seconds, format_duration)


def _each(section: str, keys: str, comparison: Comparison) -> dict[str, Comparison]:
    return {f"{section}.{key}": comparison for key in keys.split()}


def _gate(section: str) -> dict[str, Comparison]:
    return {
        f"{section}.labels.read_only": _read_only,
        **_each(
            f"{section}.labels", "destructive private untrusted sends", _order(True, None, False)
        ),
        f"{section}.sensitive": _listed("narrower"),
        f"{section}.idempotency.arguments": _replaced("wider"),
        f"{section}.idempotency.expires": _SHORTER_WIDENS,
        f"{section}.profile": _as_profile,
    }


_PROFILE_KEYS = """
    network ask_network deny_network resolve internal_hosts requests secrets authorities extends
    backend image read also_read write overlay inputs deny_paths workdir env toolchains git_identity
    cache repository ssh_agent gpg_agent write_auto_run show_secrets publish syscalls.allow
    syscalls.deny limits.time limits.cpu_time limits.memory limits.processes limits.scratch
    limits.output limits.net_sent
"""
RULES: dict[str, Comparison] = {
    **_each("profiles.NAME", _PROFILE_KEYS, _as_profile),
    **_each(
        "daemon", "max_calls max_queue parked drain_time parked_servers parked_memory", _harmless
    ),
    **_each("daemon", "audit_max_age changes_max_age", _SHORTER_WIDENS),
    "daemon.audit_max_size": _ranked(lambda size: -size, format_size),
    "daemon.engine": _replaced("wider"),
    "daemon.cgroups": _order(*reversed(CGROUPS)),
    "daemon.max_landlock_abi": _ranked(lambda abi: -(abi or 10**6)),
    "trust.combination": _order(*reversed(COMBINATIONS)),
    "trust.approval_expires": _LONGER_WIDENS,
    "trust.approval_wait": _harmless,
    "trust.unpinned": _listed("wider"),
    **_each("trust.oauth", "issuer audience keys scope claim", _replaced("wider")),
    "proxy.url": _QUIETLY_WIDER,
    "proxy.bypass": _listed("wider", _host_covers),
    **_each("export", "otlp ocsf", _destination),
    **_each("export", "headers proxy authority protocol", _QUIETLY_CHANGED),
    "export.signals": _listed("narrower"),
    "export.arguments": _ON_WIDENS,
    "export.interval": _harmless,
    "clients.NAME.allow": _listed("wider", _pattern_covers),
    **_each("clients.NAME", "ask deny", _listed("narrower", _rule_covers)),
    "clients.NAME.rate": _rate,
    "clients.NAME.run": _ON_WIDENS,
    "clients.NAME.approve_in": _order("terminal", "host"),
    "clients.NAME.approved": _approved,
    **_each("clients.NAME", "subjects certificate_names profiles", _listed("wider")),
    "clients.NAME.token_file": lambda old, new: _replaced("wider" if new else "narrower")(old, new),
    **_each("listen", "address client_ca probes", _replaced("wider")),
    **_each("listen", "certificate key", _CHANGED),
    "listen.only_daemon": _ON_WIDENS,
    "listen.search_path": _listed("wider"),
    "listen.max_connections": _harmless,
    **_gate("tools.NAME"),
    **_each("tools.NAME", "env secrets enabled", _as_profile),
    **_each("tools.NAME", "description stdin", _QUIETLY_CHANGED),
    "tools.NAME.command": _CHANGED,
    "tools.NAME.arguments": _QUIETLY_WIDER,  # a schema bounds what a call may ask for
    "tools.NAME.allow_options": _listed("wider"),
    "tools.NAME.output_schema": _harmless,
    "tools.NAME.preload": _listed("wider"),
    **_gate("servers.NAME"),
    **_gate("servers.NAME.tools.NAME"),
    **_each("servers.NAME", "env secrets enabled", _as_profile),
    **_each("servers.NAME", "command args package_directory", _CHANGED),
    **_each("servers.NAME", "url headers registry", _QUIETLY_WIDER),
    **_each("servers.NAME", "state ask_paths sampling full_start", _ON_WIDENS),
    **_each("servers.NAME", "may_read may_write", _listed("wider", lambda a, b: is_within(b, a))),
    **_each("servers.NAME", "transport revision startup_time parked_time parallel", _harmless),
    **_each("servers.NAME", "saves_before_reply rereads_files", _harmless),
    "servers.NAME.prefix": _replaced("wider"),  # clients' rules go by the name
    "servers.NAME.lifetime": _order("call", "connection"),
    "servers.NAME.preload": _order(False, None, True),
    "servers.NAME.projects": _projects,
    "servers.NAME.package_data": _listed("wider"),
    "servers.NAME.download_network": _listed("wider", _host_covers),
    "servers.NAME.oauth.scopes": lambda old, new: _listed("wider", lambda a, b: a in ("*", b))(
        ["*"] if old is None else old, ["*"] if new is None else new
    ),
    "servers.NAME.oauth.assume_pkce": _ON_WIDENS,
    **_each(
        "servers.NAME.oauth",
        "client_id client_secret private_key client_metadata_url redirect_uri issuer resource "
        "parameters grant idp_token_url idp_client_id id_token",
        _QUIETLY_WIDER,
    ),
}

_Change = tuple[str, Direction, str, str]  # subject, direction, key and what


def between_settings(old: ConfigSettings, new: ConfigSettings) -> Iterator[_Change]:
    for section in ("daemon", "trust", "proxy", "export"):
        yield from _tables(section, section, getattr(old, section), getattr(new, section))
    if old.listen and new.listen:
        yield from _tables("listen", "listen", old.listen, new.listen)
    elif listen := old.listen or new.listen:
        direction: Direction = "wider" if new.listen else "narrower"
        yield "listen", direction, "address", f"{'is' if new.listen else 'was'} {listen.address}"
    before, after = _clients(old), _clients(new)
    for name in {**before, **after}:
        was, now = (one.get(name, ClientSettings()) for one in (before, after))
        # A rule that restricts what the client cannot call anyway changes nothing.
        if not (now.allow or now.ask or now.run or now.profiles):
            kept = ("allow", "run", "profiles", "subjects", "certificate_names", "token_file")
            now = was.model_copy(update={key: getattr(now, key) for key in kept})
        yield from _tables(f"clients.{name}", "clients.NAME", was, now)
    for name, tool in new.tools.items():
        if tool.enabled:
            blank = {"command": [], "allow_options": [], "preload": [], **dict(GateSettings())}
            previous = old.tools.get(name)
            if previous and not previous.enabled:
                yield f"tools.{name}", "wider", "enabled", "from false to true"
            yield from _tables(
                f"tools.{name}", "tools.NAME", previous or tool.model_copy(update=blank), tool
            )
    for name, server in new.servers.items():
        if server.enabled:
            yield from _servers(f"servers.{name}", old.servers.get(name, ServerSettings()), server)


def _servers(subject: str, old: ServerSettings, new: ServerSettings) -> Iterator[_Change]:
    if not old.enabled:
        yield subject, "wider", "enabled", "from false to true"
    own = list(_tables(subject, "servers.NAME", old, new))
    yield from own
    for pattern in {**old.tools, **new.tools}:
        # What applies to such a tool, since another entry may take a removed one's place.
        was, now = (
            one.overridden_by(one.for_tool(pattern) or ServerToolSettings()) for one in (old, new)
        )
        for change in _tables(f"{subject}.tools.{pattern}", "servers.NAME.tools.NAME", was, now):
            if (subject, *change[1:]) not in own:
                yield change


def _clients(settings: ConfigSettings) -> dict[str, ClientSettings]:
    """With what is implied spelt out."""
    clients = dict(settings.clients) or {DEFAULT: ClientSettings(allow=["*"])}
    clients.setdefault(DEFAULT, ClientSettings())
    return {
        name: one.model_copy(
            update={
                "run": name == DEFAULT if one.run is None else one.run,
                "allow": [
                    *one.allow,
                    *(r.tool for r in one.ask if not r.argument and not set(r.tool) & set("*?[@")),
                ],
            }
        )
        for name, one in clients.items()
    }


def _tables(
    subject: str, rules: str, old: BaseModel, new: BaseModel, within: str = ""
) -> Iterator[_Change]:
    for name in type(new).model_fields:
        was, now, key = getattr(old, name), getattr(new, name), within + name
        if was == now or (rules, key) == ("servers.NAME", "tools"):
            continue
        if comparison := RULES.get(f"{rules}.{key}"):
            yield from ((subject, direction, key, what) for direction, what in comparison(was, now))
        elif isinstance(was, BaseModel) and isinstance(now, BaseModel):
            yield from _tables(subject, rules, was, now, f"{key}.")
        elif now is None:
            yield subject, "narrower", key, "is gone"
        else:
            yield subject, "wider", key, "is new" if was is None else "is different"
