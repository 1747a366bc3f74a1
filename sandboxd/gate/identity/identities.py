"""Identifies a caller from the transport, never from a call's arguments."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anyio.to_thread import run_sync

from sandboxd.base.errors import DeniedError, UnauthenticatedError
from sandboxd.call.request import Caller
from sandboxd.config.config import Config
from sandboxd.config.sections.clients import DEFAULT
from sandboxd.gate.identity.oauth import Issuer
from sandboxd.gate.identity.token_files import TokenFiles
from sandboxd.gate.identity.token_store import PREFIX, TokenStore

_MAX_TOKEN_LENGTH = 16 * 1024


class Peer(NamedTuple):
    """Who is at the other end of a TCP connection."""

    client: str
    principal: str


class Identities:
    def __init__(self, directory: Path) -> None:
        self.tokens = TokenStore(directory)
        self._files = TokenFiles()
        self._issuer: Issuer | None = None

    async def identify(self, caller: Caller, config: Config) -> Caller:
        """Replaces a caller's token with its client. The token's holder counts as the MCP host."""
        if caller.token is not None:
            client, principal = await self.authenticate(caller.token, config)
            caller = replace(caller, client=client, host_process=principal, token="")
        return replace(caller, client="") if caller.client == DEFAULT else caller

    async def of_peer(self, token: str | None, names: Sequence[str], config: Config) -> Peer:
        """By its token if it sent one, or else by the names in its certificate."""
        clients = config.settings.clients
        if token is not None:
            peer = Peer(*await self.authenticate(token, config))
        elif names:
            found = [name for name, one in clients.items() if {*one.certificate_names} & {*names}]
            client = _only(found, f"the name {names[0]!r} among its `certificate_names`")
            peer = Peer(client, f"certificate:{client}")
        else:
            raise UnauthenticatedError("no bearer token was sent")
        if peer.client == DEFAULT:  # it would have their tools, and share their servers' state
            raise DeniedError(
                f"these credentials are for client {DEFAULT!r}, which is only for callers on the "
                "daemon's machine; add [clients.NAME] there, and run `sandboxd tokens create NAME`"
            )
        # Without a table a local caller may do everything.
        if peer.client not in clients:
            raise DeniedError(f"the daemon's config has no [clients.{peer.client}] for this token")
        return peer

    async def authenticate(self, token: str, config: Config) -> tuple[str, str]:
        """Checks a bearer token. Returns the client and an id of the token's holder."""
        if named := self._files.clients_with(token, config.settings.clients):
            client = _only(named, "this token in its `token_file`")
            return client, f"token_file:{client}"
        if token.startswith(PREFIX) and (found := await run_sync(self.tokens.find, token)):
            return found.client, f"token:{found.id}"
        oauth = config.settings.trust.oauth
        if not oauth or token.count(".") != 2 or len(token) > _MAX_TOKEN_LENGTH:
            raise UnauthenticatedError("the bearer token is missing, unknown, revoked or expired")
        if not self._issuer or self._issuer.settings != oauth:
            self._issuer = Issuer(oauth)
        subject, principal = await self._issuer.verify(token)
        clients = [name for name, one in config.settings.clients.items() if subject in one.subjects]
        return _only(clients, f"the token's {oauth.claim} among its `subjects`"), principal


def _only(clients: list[str], what: str) -> str:
    if len(clients) != 1:
        raise DeniedError(f"{'more than one client' if clients else 'no client'} has {what}")
    return clients[0]
