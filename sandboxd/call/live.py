"""What a call has used and been refused so far, for `status` and `watch`."""

from collections.abc import Callable
from dataclasses import replace

from sandboxd.base.report import Denial, Usage
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.usage.call_meter import CallMeter


class LiveUsage:
    _source: tuple[Sandbox, CallMeter, Callable[[str], str]] | None = None

    def follow(self, sandbox: Sandbox, meter: CallMeter, redact: Callable[[str], str]) -> None:
        self._source = sandbox, meter, redact

    def read(self) -> tuple[Usage, list[str], list[Denial]]:
        """With the hosts reached, and without the call's sensitive values."""
        if not self._source:
            return Usage(), [], []
        sandbox, meter, redact = self._source
        traffic = sandbox.gateway.traffic_so_far()
        sent, received = traffic.sent_bytes, traffic.received_bytes
        return (
            replace(meter.so_far(), net_sent_bytes=sent, net_received_bytes=received),
            [redact(str(one["host"])) for one in traffic.hosts],
            [
                replace(one, target=redact(one.target), hint=redact(one.hint))
                for one in sandbox.denials_so_far()
            ],
        )
