"""Identifies a caller from the transport, never from a call's arguments."""

from dataclasses import replace
from pathlib import Path

from anyio.to_thread import run_sync

from sandboxd.base.errors import DeniedError, UnauthenticatedError
from sandboxd.call.request import Caller
from sandboxd.config.config import Config
from sandboxd.config.sections.clients import DEFAULT
from sandboxd.gate.identity.oauth import Issuer
from sandboxd.gate.identity.token_store import PREFIX, TokenStore

_MAX_TOKEN_LENGTH = 16 * 1024


class Identities:
    def __init__(self, directory: Path) -> None:
        self.tokens = TokenStore(directory)
        self._issuer: Issuer | None = None

    async def identify(self, caller: Caller, config: Config) -> Caller:
        """Replaces a caller's token with its client. The token's holder counts as the MCP host."""
        if caller.token is not None:
            client, principal = await self.authenticate(caller.token, config)
            caller = replace(caller, client=client, host_process=principal, token="")
        return replace(caller, client="") if caller.client == DEFAULT else caller

    async def authenticate(self, token: str, config: Config) -> tuple[str, str]:
        """Checks a bearer token. Returns the client and an id of the token's holder."""
        if token.startswith(PREFIX) and (found := await run_sync(self.tokens.find, token)):
            return found.client, f"token:{found.id}"
        oauth = config.settings.trust.oauth
        if not oauth or token.count(".") != 2 or len(token) > _MAX_TOKEN_LENGTH:
            raise UnauthenticatedError("the bearer token is missing, unknown, revoked or expired")
        if not self._issuer or self._issuer.settings != oauth:
            self._issuer = Issuer(oauth)
        subject, principal = await self._issuer.verify(token)
        clients = [name for name, one in config.settings.clients.items() if subject in one.subjects]
        if len(clients) != 1:
            how_many = "more than one client" if clients else "no client"
            raise DeniedError(f"{how_many} has the token's {oauth.claim} among its `subjects`")
        return clients[0], principal
