"""The exception with which the gateway refuses traffic."""

from sandboxd.base.report import DenialKind, Denials


class Refusal(Exception):
    """Ends a lookup, a request or a connection. `status` is what an HTTP client is answered."""

    def __init__(
        self, target: str, hint: str, status: int = 403, kind: DenialKind = DenialKind.NETWORK
    ) -> None:
        super().__init__(f"{target}: {hint}")
        self.target, self.hint, self.status, self.kind = target, hint, status, kind

    def record(self, denials: Denials) -> None:
        denials.add(self.kind, self.target, self.hint)
