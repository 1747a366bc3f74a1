"""Opens TLS channels to the daemons at an address, and replaces them to find new ones."""

import json
import os
import re
import ssl
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from sandboxd.base.errors import ConfigError
from sandboxd.client.remote.target import Target, setting
from sandboxd.rpc.convert import KEEPALIVE_OPTIONS, TRANSPORT_OPTIONS

# gRPC looks a name up again only when a connection ends. The daemon could end them by age, but
# that would also part an MCP host from the daemon that keeps its shell.
MAX_AGE_SECONDS = 30.0

_OPTIONS = (
    *TRANSPORT_OPTIONS,
    *KEEPALIVE_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    # Before the daemon ends an idle connection, which gRPC would log.
    ("grpc.client_idle_timeout_ms", 20_000),
    # Only call.py repeats a call, whatever a DNS record may say.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # how long connecting may take
)
_ALL: object = {"round_robin": {}}
_ANY_ONE: object = {"pick_first": {"shuffleAddressList": True}}
_CONNECT = "/sandboxd.v1.SandboxService/Connect"


class Channels:
    """With `stays`, all RPCs go where the last `Connect` went. Otherwise they are spread."""

    def __init__(self, target: Target, *, stays: bool) -> None:
        self.target, self.stays = target, stays
        self.have_reached = False
        self.times_closed = 0
        self._name = target.grpc_target()
        self._lock = threading.Lock()
        self._running: dict[grpc.Channel, set[Any]] = {}  # the last is the one in use
        self._expires = 0.0

    def start(self, method: str, requests: Iterator[bytes], timeout: float | None) -> Any:
        token = self.target.bearer()
        metadata = (("authorization", f"Bearer {token}"),) if token else ()
        with self._lock:
            if not self._running:
                # For one call only, which is all that a command makes.
                self._open(_ANY_ONE, 0)
            elif self.stays and method == _CONNECT:
                self._open(_ANY_ONE, 0)
            elif not self.stays and time.monotonic() >= self._expires:
                self._open(_ALL, MAX_AGE_SECONDS)
            *earlier, channel = self._running
            for unused in [one for one in earlier if not self._running[one]]:
                del self._running[unused]
                unused.close()
            call: Any = channel.stream_stream(method)
            rpc = call(requests, timeout, metadata)
            self._running[channel].add(rpc)
            rpc.add_done_callback(self._running[channel].discard)
            return rpc

    def close(self) -> None:
        with self._lock:
            self.times_closed += 1
            while self._running:
                self._running.popitem()[0].close()

    def _open(self, balancing: object, seconds: float) -> None:
        options = [
            *_OPTIONS,
            ("grpc.service_config", json.dumps({"loadBalancingConfig": [balancing]})),
            # Through the usual https_proxy, every call would go to one daemon, or to none.
            ("grpc.enable_http_proxy", int("grpc_proxy" in os.environ)),
        ]
        if self.target.server_name:
            options.append(("grpc.ssl_target_name_override", self.target.server_name))
        self._running[grpc.secure_channel(self._name, self._credentials(), options)] = set()
        self._expires = time.monotonic() + seconds

    def _credentials(self) -> grpc.ChannelCredentials:
        roots = self._pem("ca", "CERTIFICATE") if self.target.ca else _system_roots()
        if not self.target.certificate:
            return grpc.ssl_channel_credentials(roots)
        chain = self._pem("certificate", "CERTIFICATE")
        key = self._pem("key" if self.target.key else "certificate", "(?:RSA |EC )?PRIVATE KEY")
        if problem := _problem_with(chain, key):
            raise ConfigError(f"{setting('certificate')}: {self.target.certificate} {problem}")
        return grpc.ssl_channel_credentials(roots, key, chain)

    def _pem(self, name: str, kind: str) -> bytes:
        block = rf"-----BEGIN {kind}-----[\w+/=\s]+-----END {kind}-----"
        if not (blocks := re.findall(block, self.target.read(name), re.ASCII)):
            what = "certificate" if kind == "CERTIFICATE" else "private key without a password"
            path = getattr(self.target, name)
            raise ConfigError(f"{setting(name)}: {path} holds no {what} in PEM form")
        return "\n".join([*blocks, ""]).encode()


def _problem_with(chain: bytes, key: bytes) -> str | None:
    """gRPC would tell only that the connection failed."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        certificate = x509.load_pem_x509_certificate(chain)
        if load_pem_private_key(key, None).public_key() != certificate.public_key():
            return f"does not go with the key in {setting('key')}"
    except ValueError:
        return "or its key is damaged; copy both again"
    if certificate.not_valid_after_utc.timestamp() < time.time():
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}; renew it"
    return None


def _system_roots() -> bytes | None:
    """A company's authority is there. With None, gRPC uses its own list."""
    roots = ssl.create_default_context().get_ca_certs(binary_form=True)
    return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode() or None
