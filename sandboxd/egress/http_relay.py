"""Relays the HTTP/1 requests of one connection, checking each and streaming the bodies."""

from contextlib import suppress
from http import HTTPStatus
from typing import cast

import anyio
import h11
from anyio.abc import ByteStream

from sandboxd.base.errors import HostError, first_of
from sandboxd.base.report import Denials
from sandboxd.egress import ca_bundle
from sandboxd.egress.consent import About, Need
from sandboxd.egress.destination import Destination
from sandboxd.egress.http_peer import HttpPeer
from sandboxd.egress.index_watch import IndexWatch
from sandboxd.egress.outgoing_request import OutgoingRequest
from sandboxd.egress.redact import EchoRedactor, encodings
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Route
from sandboxd.egress.secret_store import SecretStore
from sandboxd.egress.splice_pipe import PIPE_BYTES
from sandboxd.egress.tcp_stream import BROKEN, TcpStream, copy_both_ways
from sandboxd.egress.upstream import BAD_GATEWAY, Upstream, proxy_login, proxy_refusal
from sandboxd.egress.websocket import FrameRedactor


class HttpRelay:
    """For intercepted TLS, `opened` is the decrypted stream and the route of its SNI."""

    def __init__(
        self,
        tcp: TcpStream,
        opened: tuple[ByteStream, Route] | None,
        to: Destination,
        upstream: Upstream,
        secret_store: SecretStore,
        denials: Denials,
    ) -> None:
        self._tcp, self._to, self._policy, self._upstream = tcp, to, to.policy, upstream
        self._secret_store, self._denials = secret_store, denials
        self._client = HttpPeer(opened[0] if opened else tcp, h11.SERVER)
        self._tls_route = opened[1] if opened else None
        self._server: tuple[Route, HttpPeer] | None = None
        self._method = b""

    async def run(self) -> None:
        try:
            while isinstance(request := await self._from_client(), h11.Request):
                self._method = request.method
                await self._exchange(request)
                if not self._client.next_cycle():
                    break
        except* Refusal as refusals:
            if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise
            await self._refuse(cast(Refusal, first_of(refusals)))

    async def _exchange(self, request: h11.Request) -> None:
        outgoing = OutgoingRequest(request, self._to.best_route)
        route = self._to.named(outgoing.hostname, "Host header")
        if self._tls_route and route != self._tls_route:
            raise Refusal(str(route), f"it is the Host header inside TLS to {self._tls_route}")
        inspected = self._policy.inspects(route.hostname, route.port)
        if inspected:
            outgoing.inspect(self._policy, route)
            await self._add_secrets(outgoing, route)
            self._prepare_for_registry(outgoing, route)
        watch = self._index_watch(outgoing, route) if self._policy.registries else None
        proxy = None if self._tls_route else route.proxy
        if proxy:
            outgoing.headers += proxy_login(proxy)
            outgoing.masks |= encodings(proxy.credentials) - {b""}
        head = outgoing.finish(route, absolute=proxy is not None)
        server = await self._connect(route)
        await server.send(head)
        if inspected:
            self._upstream.counter.request(
                route.hostname, route.port, outgoing.method, outgoing.path
            )

        redactor = EchoRedactor(outgoing.masks)
        async with anyio.create_task_group() as body:
            body.start_soon(self._send_body, server, not inspected)
            await self._return_response(server, route, redactor, watch)
            body.cancel_scope.cancel()  # the server answered early
        if server.http.their_state is h11.SWITCHED_PROTOCOL:
            first = self._client.http.trailing_data[0], server.http.trailing_data[0]
            frames = FrameRedactor(redactor).feed if outgoing.masks and inspected else None
            await copy_both_ways(self._client.stream, server.stream, first, (None, frames))

    async def _add_secrets(self, outgoing: OutgoingRequest, route: Route) -> None:
        secrets = self._policy.secrets_for(route.hostname, route.port)
        for secret in (one for one in self._policy.secrets if one.asks and one not in secrets):
            need = Need(About.SECRET, route.hostname, route.port, secret.name)
            if outgoing.holds(secret.placeholder):
                await self._to.permissions.require(need)
            elif secret.placeholder in outgoing.path:
                raise Refusal(str(route), _cannot_fill(secret.name, "path"))
            if self._to.permissions.is_given(need):
                secrets.append(secret)
        try:
            values = {secret: await self._secret_store.value(secret) for secret in secrets}
        except HostError as error:
            raise Refusal(str(route), str(error), BAD_GATEWAY) from None
        if values:
            local = bool(route.addresses) and all(one.is_loopback for one in route.addresses)
            outgoing.add_secrets(values, route, in_clear=not (self._tls_route or local))

    def _prepare_for_registry(self, outgoing: OutgoingRequest, route: Route) -> None:
        links, at = self._to.permissions.links, (route.hostname, route.port)
        # A login is lent for reading only, also where the profile allows more.
        login = links.authorization(at, outgoing.path, tls=self._tls_route is not None)
        if login and outgoing.method in ("GET", "HEAD"):
            outgoing.log_in(login)
        elif links.registry_at(at, outgoing.path):
            outgoing.accept_only_gzip()

    def _index_watch(self, outgoing: OutgoingRequest, route: Route) -> IndexWatch:
        scheme = "https" if self._tls_route else "http"
        return IndexWatch(self._to.permissions.links, route, scheme, outgoing.path)

    async def _connect(self, route: Route) -> HttpPeer:
        if self._server:
            last, server = self._server
            assert self._upstream.tcp
            # Unexpected data means that the server has closed, or is out of step.
            spoke = self._upstream.tcp.is_readable() or server.http.trailing_data[0]
            if last == route and not spoke and server.next_cycle():
                return server
            self._upstream.close()
        await self._upstream.connect(route, tunnel=self._tls_route is not None)
        if self._tls_route:
            try:
                private = ca_bundle.read_authorities(self._policy.authorities)
            except HostError as error:
                raise Refusal(str(route), str(error), BAD_GATEWAY) from None
            await self._upstream.start_tls(route, ca_bundle.client_context(private))
        self._server = route, HttpPeer(self._upstream.stream, h11.CLIENT)
        return self._server[1]

    async def _from_client(self) -> h11.Event:
        try:
            return await self._client.next()
        except h11.RemoteProtocolError as error:
            if self._client.http.trailing_data[1]:
                raise ConnectionAbortedError from None  # it only went away
            hint = f"it sent what cannot be read as HTTP/1: {str(error).partition(':')[0]}"
            raise Refusal(str(self._tls_route or self._to.best_route), hint, 400) from None

    async def _send_body(self, server: HttpPeer, with_trailers: bool) -> None:
        while server.http.our_state is h11.SEND_BODY:
            event = await self._from_client()
            if isinstance(event, h11.EndOfMessage) and not with_trailers:
                event = h11.EndOfMessage()
            elif isinstance(event, h11.Data):
                self._note_placeholders(event.data)
            try:
                await server.send(event)
            except BROKEN:
                break  # its answer may say why
        else:
            # Tell the server if the client stops waiting, or it would go on working.
            if not self._client.http.trailing_data[0] and not await self._client.listen():
                await self._upstream.send_eof()
        self._tcp.delivered = True

    def _note_placeholders(self, body: bytes) -> None:
        for secret in self._policy.secrets:
            if secret.asks and secret.placeholder.encode() in body:
                hint = _cannot_fill(secret.name, "body")
                Refusal(str(self._tls_route or self._to.best_route), hint).record(self._denials)

    async def _return_response(
        self, server: HttpPeer, route: Route, redactor: EchoRedactor, watch: IndexWatch | None
    ) -> None:
        left = 0  # of a body that nothing here needs to see
        while self._client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            try:
                event = await server.next()
                if isinstance(event, h11.Response) and event.status_code == 407 and route.proxy:
                    raise proxy_refusal(route, 407)
                for one in await watch.feed(event) if watch else [event]:
                    await self._client.send(*self._masked(one, redactor))
                if isinstance(event, h11.Response) and not (watch or redactor.has_values):
                    left = _content_length(event)
                elif isinstance(event, h11.Data):
                    left -= len(event.data)
                    if left > PIPE_BYTES and await server.pass_body_on(self._client, left):
                        return
            except h11.ProtocolError:
                if server.http.trailing_data[1]:
                    raise ConnectionAbortedError from None  # it hung up, and so do we
                # h11's own message may quote a secret.
                raise Refusal(str(route), "its answer is not HTTP/1", BAD_GATEWAY) from None

    def _masked(self, event: h11.Event, redactor: EchoRedactor) -> list[h11.Event]:
        if isinstance(event, h11.Data):
            return _data(redactor.feed(event.data))
        if not isinstance(event, h11.InformationalResponse | h11.Response | h11.EndOfMessage):
            raise ConnectionAbortedError
        headers = [(redactor.whole(k), redactor.whole(v)) for k, v in event.headers.raw_items()]
        if isinstance(event, h11.EndOfMessage):
            trailers = headers if self._client.http.their_http_version == b"1.1" else []
            return [*_data(redactor.flush()), h11.EndOfMessage(headers=trailers)]
        reason = redactor.whole(event.reason)
        return [type(event)(status_code=event.status_code, headers=headers, reason=reason)]

    async def _refuse(self, refusal: Refusal) -> None:
        refusal.record(self._denials)
        text = f"sandboxd refused {refusal}\n".encode()
        headers = {
            "Content-Type": "text/plain; charset=utf-8",
            "Content-Length": str(len(text)),
            "Connection": "close",
        }
        reason = HTTPStatus(refusal.status).phrase
        head = h11.Response(status_code=refusal.status, headers=[*headers.items()], reason=reason)
        with suppress(h11.LocalProtocolError):
            body = [] if self._method == b"HEAD" else _data(text)
            await self._client.send(head, *body, h11.EndOfMessage())


def _cannot_fill(name: str, where: str) -> str:
    return (
        f"the tool puts {name} in the request's {where}, where it stays a placeholder; to give "
        "the tool the real value, remove `ask`, `hosts` and `prefix` from that secret"
    )


def _content_length(response: h11.Response) -> int:
    """h11 has checked it. A chunked body has none, whatever the header says."""
    headers = dict(response.headers)
    return 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))


def _data(data: bytes) -> list[h11.Event]:
    """A Data event, or none for no data, since an empty chunk would end the body."""
    return [h11.Data(data=data)] if data else []
