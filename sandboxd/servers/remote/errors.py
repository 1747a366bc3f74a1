"""What goes wrong with a remote server, sorted by whether the request may have run."""

import shlex
from dataclasses import replace

from sandboxd.base.report import Denial, Outcome
from sandboxd.base.text import printable, shorten
from sandboxd.call.connection import INTERNAL_ERROR
from sandboxd.call.request import CALL_TOOL
from sandboxd.call.result import Result, text_block
from sandboxd.servers.failure import ServerError


class RemoteError(ServerError):
    """The request did not run. `said` is the server's own text, which the record does not keep."""

    def __init__(
        self,
        server: str,
        what: str,
        *,
        said: str = "",
        status: int | None = None,
        denials: tuple[Denial, ...] = (),
    ) -> None:
        super().__init__(f"server {server!r} {what}", denials=denials)
        self.server, self.what, self.status = server, what, status
        self.said = said and f"The server said: {printable(shorten(' '.join(said.split()), 400))}"

    def __str__(self) -> str:
        return "\n".join(filter(None, [super().__str__(), self.said]))

    def result(self, method: str) -> Result:
        result = Result(self.outcome, reason=self.reason, denials=self.denials, unsent=True)
        if method != CALL_TOOL:
            return replace(result, error={"code": INTERNAL_ERROR, "message": self.said})
        content = [text_block(self.said)] if self.said else []
        return replace(result, body={"content": content, "isError": True})


class NoReplyError(RemoteError):
    """The request left this machine, and nothing says whether it ran."""

    def of_no_call(self) -> RemoteError:
        """For a handshake or a listing, after which the call itself has still not been sent."""
        error = RemoteError(self.server, self.what, status=self.status)
        error.said = self.said
        return error

    def result(self, method: str) -> Result:
        reason = (
            f"{self.reason}. The call may or may not have taken effect, and was not sent again; "
            "check before you repeat it"
        )
        return replace(super().result(method), outcome=Outcome.UNKNOWN, reason=reason, unsent=False)


class SessionExpiredError(RemoteError):
    """The server has forgotten the session, so the request can be sent again in a new one."""


class LoginNeededError(RemoteError):
    def __init__(
        self, server: str, client: str, why: str = "needs a login", more: str = ""
    ) -> None:
        self.command = login_command(server, client)
        how = f"Ask the user to run `{self.command}` in a terminal, and then try again"
        super().__init__(server, f"{why}. {how}{more}")


def login_command(server: str, client: str) -> str:
    return shlex.join(["sandboxd", "login", server, *(["--client", client] if client else [])])
