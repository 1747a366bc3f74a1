"""The start of every RPC: the config in force, and who is calling."""

import os

from sandboxd.base.errors import DeniedError, RequestError
from sandboxd.call.cancellation import Cancellation
from sandboxd.call.request import CALL_TOOL, RUN, Call, Caller, ShellOptions
from sandboxd.config.config import Config
from sandboxd.daemon.call import refuse
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.requests import Exchange, NotRunError, understood
from sandboxd.gate import remote_callers
from sandboxd.gate.access import Decision, check_known, decide, decide_remote_command
from sandboxd.parsing.arguments import parse_object
from sandboxd.policy.subjects import Subject
from sandboxd.rpc.v1 import caller_pb2
from sandboxd.sandbox.config_snapshot import ConfigSnapshot

_MAX_CALLER_BYTES = 128 * 1024


async def admit(
    daemon: Daemon, exchange: Exchange, caller: caller_pb2.Caller, wanted: str | None = None
) -> tuple[ConfigSnapshot, Caller]:
    """The config in force, and who is asking. A stranger's try at what is `wanted` is recorded."""
    snapshot = await daemon.live_config.require()
    try:
        found = await identify(daemon, exchange, snapshot, caller)
        check_known(snapshot.config.settings.clients, found.client)
        _check_shell_options(snapshot.config, found)
    except DeniedError as error:
        if wanted is not None:
            name = "(token)" if caller.HasField("token") else caller.client
            stranger = Caller(daemon.home, exchange.peer.client if exchange.peer else name)
            call = Call(snapshot, stranger, CALL_TOOL, wanted, {}, Cancellation())
            await refuse(daemon, call, error)
        raise
    _take_secrets(snapshot, found)
    return snapshot, found


def _take_secrets(snapshot: ConfigSnapshot, caller: Caller) -> None:
    """The daemon may have been started by systemd, or by a host that has other variables."""
    sent = dict(caller.environment)
    for server in snapshot.config.settings.servers.values() if sent else ():
        for name in (secret.env for secret in server.secrets.values() if secret.env in sent):
            if name and sent[name] and f"{name}}}" not in sent[name]:  # unset, so left as ${NAME}
                snapshot.egress.secret_store.sent[name] = sent[name]


def _check_shell_options(config: Config, caller: Caller) -> None:
    """Choosing a profile is as much as `sandboxd run` can do."""
    if (clients := config.settings.clients) and (caller.shell.profile or caller.shell.grants):
        if caller.is_remote:
            remote_callers.check_profile_name(clients, caller.client, caller.shell.profile)
            verdict = decide_remote_command(clients, caller.client)
        else:
            verdict = decide(clients, caller.client, Subject("command", RUN), {})
        if verdict.decision is Decision.DENY:
            raise DeniedError(f"--profile and grants are refused, as {verdict.reason}")


async def identify(
    daemon: Daemon, exchange: Exchange, snapshot: ConfigSnapshot, caller: caller_pb2.Caller
) -> Caller:
    found = _described(daemon, caller)
    if exchange.is_remote:
        assert exchange.peer
        found = remote_callers.identified(found, exchange.peer, snapshot.config)
    else:
        found = await daemon.gate.identities.identify(found, snapshot.config)
    found = daemon.connections.join(caller.connection_id, found) if caller.connection_id else found
    if found.connection:
        found.connection.host_name = caller.host_name
    return found


def _described(daemon: Daemon, caller: caller_pb2.Caller) -> Caller:
    if daemon.stopping.is_set():
        raise NotRunError("the daemon is stopping; try again")
    if understood(caller).ByteSize() > _MAX_CALLER_BYTES:
        raise RequestError("the description of the caller is over 128 KiB")
    if "\0" in caller.project + caller.search_path:
        raise RequestError("the project and the search path must not contain a NUL character")
    if caller.project and not caller.project.startswith("/"):
        raise RequestError(f"the project must be an absolute path, not {caller.project!r}")
    return Caller(
        home=daemon.home,
        client=caller.client,
        token=caller.token if caller.HasField("token") else None,
        project=os.path.realpath(caller.project) if caller.project else None,
        search_path=caller.search_path,
        only_server=caller.only_server,
        host_process=caller.host_process,
        capabilities=parse_object(caller.capabilities_json, "the capabilities"),
        environment=tuple(sorted(caller.environment.items())),
        shell=_shell_options(caller.shell) if caller.HasField("shell") else ShellOptions(),
        exposed_earlier=tuple(caller.history.exposures),
        kept_earlier=tuple(caller.history.kept),
    )


def _shell_options(given: caller_pb2.ShellOptions) -> ShellOptions:
    lists = {key: list(getattr(given, key)) for key in ("read", "write", "network", "publish")}
    grants = lists | {"env": dict(sorted(understood(given).env.items()))}
    return ShellOptions(given.profile, {key: one for key, one in grants.items() if one}, given.keep)
