"""Counts what a call sends and receives, for its report and its audit record."""

from dataclasses import dataclass
from typing import Any

from sandboxd.base.report import DenialKind
from sandboxd.egress.refusal import Refusal

# The tool chooses hostnames and paths, so the record of them is bounded.
MAX_HOSTS = 256
MAX_REQUESTS = 200
MAX_PATH_LENGTH = 256


@dataclass(frozen=True)
class Traffic:
    """Each of `hosts` is a JSON object: host, port, sent_bytes, received_bytes and requests."""

    sent_bytes: int = 0
    received_bytes: int = 0
    hosts: tuple[dict[str, Any], ...] = ()


_NO_TRAFFIC = Traffic()


class TrafficCounter:
    def __init__(self, max_sent: int | None) -> None:
        self._max_sent = max_sent
        self._hosts: dict[tuple[str, int], dict[str, Any]] = {}
        self._sent = self._received = self._requests = 0

    def sending(self, hostname: str, port: int, size: int) -> None:
        """Counts bytes before they are sent. Raises Refusal if they would exceed the limit."""
        if self._max_sent is not None and self._sent + size > self._max_sent:
            hint = f"a call may send {self._max_sent} bytes; raise `limits.net_sent`"
            raise Refusal("net_sent", hint, kind=DenialKind.LIMIT)
        self._sent += size
        self._entry(hostname, port)["sent_bytes"] += size

    def received(self, hostname: str, port: int, size: int) -> None:
        self._received += size
        self._entry(hostname, port)["received_bytes"] += size

    def request(self, hostname: str, port: int, method: str, path: str) -> None:
        entry = self._entry(hostname, port)
        self._requests += 1
        if self._requests > MAX_REQUESTS:
            entry["requests_omitted"] = entry.get("requests_omitted", 0) + 1
        else:
            request = {"method": method[:32], "path": path[:MAX_PATH_LENGTH]}
            entry.setdefault("requests", []).append(request)

    @property
    def is_empty(self) -> bool:
        return not self._hosts

    def so_far(self) -> Traffic:
        return Traffic(self._sent, self._received, tuple(self._hosts.values()))

    def drain(self) -> Traffic:
        if not self._hosts:
            return _NO_TRAFFIC
        traffic = self.so_far()
        self._hosts = {}
        self._sent = self._received = self._requests = 0
        return traffic

    def _entry(self, hostname: str, port: int) -> dict[str, Any]:
        if (hostname, port) not in self._hosts and len(self._hosts) >= MAX_HOSTS:
            hostname, port = "(others)", 0
        if (hostname, port) not in self._hosts:
            entry = {"host": hostname, "port": port, "sent_bytes": 0, "received_bytes": 0}
            self._hosts[hostname, port] = entry
        return self._hosts[hostname, port]
