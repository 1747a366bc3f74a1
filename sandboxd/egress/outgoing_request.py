"""Checks one HTTP request and rewrites it for forwarding. No I/O."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote

import h11

from sandboxd.egress.redact import encodings
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Route
from sandboxd.parsing.hostnames import endpoint, split_port
from sandboxd.parsing.request_rules import normalise_path
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.registries import READING
from sandboxd.policy.secrets import Secret

_ABSOLUTE = re.compile(r"https?://(?P<authority>[^/?#]*)/?(?P<rest>.*)", re.IGNORECASE)
# Frameworks and front ends let these headers override the method, path or hostname.
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_REROUTING = (b"x-original-url", b"x-rewrite-url", b"x-forwarded-host", b"x-host", b"forwarded")
# With these, a server could echo a secret compressed or in pieces, which no mask would match.
_ENCODING_AND_RANGE = (b"accept-encoding", b"te", b"range", b"if-range", b"request-range")


class OutgoingRequest:
    """A request on its way from the tool to a server. Its methods raise Refusal."""

    def __init__(self, request: h11.Request, to: Route) -> None:
        self.method, self.target = request.method.decode(), request.target.decode()
        self.headers = list(request.headers.raw_items())
        self.masks: set[bytes] = set()  # values to redact from the response
        try:
            self.hostname = self._read_host(request)
        except ValueError as error:
            raise Refusal(str(to), f"a request was refused: {error}", 400) from None
        # After an upgrade to HTTP/2, no later request could be read.
        if any(b"h2" in value.lower() for value in self._values(b"upgrade")):
            self._drop(b"upgrade", b"http2-settings")

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def inspect(self, policy: NetworkPolicy, route: Route) -> None:
        """Drops headers that could bypass a check, and applies the `requests` rules."""
        self._drop(*_REROUTING, b"sec-websocket-extensions")
        if [value.lower() for value in self._values(b"upgrade")] != [b"websocket"]:
            self._drop(b"upgrade")
        if policy.request_limit(route.hostname, route.port):
            self._apply_rules(policy, route)

    def add_secrets(self, values: Mapping[Secret, bytes], route: Route, in_clear: bool) -> None:
        self._drop(*_ENCODING_AND_RANGE)
        self.headers.append((b"Accept-Encoding", b"identity"))
        for secret, value in values.items():
            self.masks |= encodings(value)
            if self._substitute(secret.placeholder, value) and in_clear and not secret.plain_http:
                hint = f"{secret.name} would travel without TLS; use https, or set its `plain_http`"
                raise Refusal(str(route), hint)

    def holds(self, placeholder: str) -> bool:
        """Whether it has the placeholder where `add_secrets` would fill it in."""
        filled = (self._fill(text, placeholder, b"") != text for _, text in self.headers)
        return placeholder in self.target.partition("?")[2] or any(filled)

    def log_in(self, authorization: str) -> None:
        """Adds a registry's login."""
        self._drop(b"authorization", *_ENCODING_AND_RANGE)
        self.headers.append((b"Accept-Encoding", b"identity"))
        self.headers.append((b"Authorization", authorization.encode()))
        self.masks |= encodings(authorization.split()[-1].encode())

    def accept_only_gzip(self) -> None:
        """So that the gateway can read the answer too."""
        accepted = b",".join(self._values(b"accept-encoding"))
        self._drop(b"accept-encoding")
        self.headers.append((b"Accept-Encoding", b"gzip" if b"gzip" in accepted else b"identity"))

    def finish(self, route: Route, *, absolute: bool) -> h11.Request:
        authority = endpoint(route.hostname, None if route.port == 80 else route.port)
        if not self._values(b"host"):
            self.headers.insert(0, (b"Host", authority.encode()))
        if absolute and not self.target.startswith("/"):
            raise Refusal(str(route), "a proxy cannot carry a request that has no path", 400)
        target = f"http://{authority}{self.target}" if absolute else self.target
        return h11.Request(method=self.method, target=target, headers=self.headers)

    def _read_host(self, request: h11.Request) -> str | None:
        if request.http_version not in (b"1.0", b"1.1"):
            raise ValueError("only HTTP/1.0 and HTTP/1.1 can be checked")
        chunked = self._values(b"transfer-encoding")
        if chunked and (self._values(b"content-length") or request.http_version == b"1.0"):
            raise ValueError("where its body ends is ambiguous")
        if self.method.upper() == "CONNECT":
            raise ValueError("CONNECT would hide its destination; set `[proxy]` in the config")
        if absolute := _ABSOLUTE.fullmatch(self.target):
            self._drop(b"host")
            self.headers.insert(0, (b"Host", absolute["authority"].encode()))
            self.target = f"/{absolute['rest']}"
        if not self.target.startswith("/") and self.target != "*":
            raise ValueError("its target is not a path")
        hosts = self._values(b"host")
        return split_port(hosts[0].decode("latin-1"))[0] if hosts else None

    def _apply_rules(self, policy: NetworkPolicy, route: Route) -> None:
        written, mark, query = self.target.partition("?")
        try:
            path = normalise_path(written)
        except ValueError as error:
            raise Refusal(f"{self.method} {route}{written}", str(error), 400) from None
        overrides = [value.decode("latin-1").upper() for value in self._values(*_METHOD_OVERRIDES)]
        for method in (self.method, *overrides):
            verdict = policy.decide_request(route.hostname, route.port, method, path)
            if not verdict.allowed:
                raise Refusal(f"{method} {route}{path}", verdict.reason)
        limit = policy.request_limit(route.hostname, route.port)
        # Where every path may be read, it goes as written: registries tell %2f from %2F.
        if not (
            limit
            and READING in limit.rules
            and self.method in READING.methods
            and policy.registries
        ):
            self.target = path + mark + query
        # A server that expects no body may read one as the next request.
        has_body = set(self._values(b"content-length", b"transfer-encoding")) - {b"0"}
        if has_body and self.method not in ("POST", "PUT", "PATCH"):
            self._drop(b"connection")
            self.headers.append((b"Connection", b"close"))

    def _substitute(self, placeholder: str, value: bytes) -> bool:
        """Fills in a secret in headers and the query. Never in path or body, which get stored."""
        before = self.target, self.headers
        path, mark, query = self.target.partition("?")
        self.target = path + mark + query.replace(placeholder, quote(value, safe=""))
        self.headers = [
            (name, text if name.lower() == b"host" else self._fill(text, placeholder, value))
            for name, text in self.headers
        ]
        return before != (self.target, self.headers)

    def _fill(self, text: bytes, placeholder: str, value: bytes) -> bytes:
        scheme, _, encoded = text.partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                login = base64.b64decode(encoded.strip(), validate=True)
                if placeholder.encode() in login:
                    encoded = base64.b64encode(login.replace(placeholder.encode(), value))
                    self.masks |= encodings(encoded)
                    return scheme + b" " + encoded
        return text.replace(placeholder.encode(), value)

    def _values(self, *names: bytes) -> list[bytes]:
        return [value for name, value in self.headers if _folded(name) in names]

    def _drop(self, *names: bytes) -> None:
        self.headers = [header for header in self.headers if _folded(header[0]) not in names]


def _folded(name: bytes) -> bytes:
    """Normalises a header's name. CGI-style servers cannot tell `_` from `-`."""
    return name.lower().replace(b"_", b"-")
