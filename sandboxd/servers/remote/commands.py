"""The work behind `login`, `logout` and a trial of a new remote server, outside the daemon."""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import anyio

from sandboxd.audit.format import LOGIN
from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Outcome
from sandboxd.base.tasks import background_tasks
from sandboxd.call.request import Caller
from sandboxd.call.result import Result
from sandboxd.config.config import Config
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.parsing.suggestions import suggest
from sandboxd.parsing.urls import Url
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.failure import ServerError
from sandboxd.servers.launch import Launch
from sandboxd.servers.listing import Listing
from sandboxd.servers.remote.http import traffic
from sandboxd.servers.remote.login_store import LoginStore
from sandboxd.servers.remote.servers import narrowed
from sandboxd.servers.remote.session import RemoteSession, measured


@dataclass(frozen=True)
class Login:
    scopes: Sequence[str]
    place: str  # where the tokens are kept


def plan(dirs: Dirs, config: Config, name: str, caller: Caller) -> Launch:
    """Raises SandboxdError unless it is a remote server that the ceiling admits."""
    remote = [one for one, settings in config.settings.servers.items() if settings.url]
    if name not in remote:
        raise RequestError(f"no server with a `url` is called {name!r}{suggest(name, remote)}")
    launch = narrowed(Launch.plan(ConfigSnapshot.of(dirs, config), name, caller))
    launch.admit()
    dirs.create()
    return launch


async def list_once(launch: Launch) -> Listing:
    """Raises SandboxdError, such as LoginNeededError."""
    with ActivityLog.of_command_line(launch.dirs) as activity:
        async with background_tasks() as tasks:
            session = RemoteSession(launch, _logins(launch), activity, lambda *_: None)
            await session.open(tasks)
            return session.listing


async def log_in(
    launch: Launch,
    scopes: Sequence[str],
    show: Callable[[str], None],
    say: Callable[[str], None],
) -> Login:
    """`show` gets the address of the page on which the user agrees."""
    from sandboxd.servers.remote.callback import Callback
    from sandboxd.servers.remote.oauth import OAuth

    settings, logins = launch.settings, _logins(launch)
    if "authorization" in map(str.lower, settings.headers):
        raise RequestError(f"server {launch.name!r} has an Authorization header; remove it first")
    if not await logins.is_readable():
        logins.delete()
    # A call that lacked a scope has left its challenge, which says more than a handshake's.
    earlier = logins.notes.get("challenge")
    with suppress(ServerError):
        await list_once(launch)
    is_step_up = earlier and earlier[1] == 403
    url, status, header = (is_step_up and earlier) or logins.notes.get("challenge") or ("", 0, "")
    oauth = OAuth(launch, logins)
    async with _recorded(launch):
        with oauth.explained():
            challenge = oauth.challenge(status, header) if url == settings.url else None
            if settings.oauth.grant != "authorization_code":
                return Login((await oauth.auth.refresh()).scopes, logins.place)
            # Only a refresh can tell whether the server still knows the registered client.
            if (old := await oauth.auth.get_tokens()) and old.refresh_token:
                with suppress(SandboxdError), oauth.explained():
                    await oauth.auth.refresh()
            named = settings.oauth.redirect_uri
            port = Url.parse(named).port if named else logins.notes.get("port", 0)
            with Callback(port, fixed=bool(named)) as callback:
                # The hash gives each issuer its own address, which prevents a mix-up (RFC 9700).
                path = "callback" if oauth.has_own_client else "{issuer_hash}/callback"
                request = await oauth.auth.start_authorization(
                    challenge,
                    session_id=(session := secrets.token_hex(16)),
                    additional_scopes=scopes,
                    redirect_uri=named or f"http://127.0.0.1:{callback.port}/{path}",
                )
                await logins.note(port=callback.port)
                callback.expect(request.state)
                show(request.url)
                answer = await callback.wait(say)
            await oauth.auth.finish_authorization(answer, session_id=session)
            await logins.note(login_id=secrets.token_hex(8), challenge=None)
            return Login((await oauth.auth.status()).scopes, logins.place)


async def revoke(launch: Launch) -> bool:
    """Whether the authorisation server took the tokens back."""
    from sandboxd.servers.remote.oauth import OAuth

    oauth = OAuth(launch, _logins(launch))
    async with _recorded(launch, {"logout": True}):
        with oauth.explained():
            return await oauth.auth.delete_tokens()


@asynccontextmanager
async def _recorded(
    launch: Launch, arguments: dict[str, bool] | None = None
) -> AsyncIterator[None]:
    """Puts the block's traffic in the audit record."""
    with ActivityLog.of_command_line(launch.dirs) as activity:
        counter, began = TrafficCounter(None), anyio.current_time()
        traffic.set(counter)
        entry = await activity.begin(launch, LOGIN, arguments)
        result = Result(Outcome.CANCELLED)
        try:
            yield
            result = Result(Outcome.OK)
        except ServerError as error:
            result = Result(Outcome.FAILED, reason=error.reason, denials=error.denials)
            raise
        except SandboxdError as error:
            result = replace(Result.of_error(error), outcome=Outcome.FAILED)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await activity.end(entry, launch, measured(result, counter, began))


def _logins(launch: Launch) -> LoginStore:
    return LoginStore(launch.dirs, launch.name, launch.client)
