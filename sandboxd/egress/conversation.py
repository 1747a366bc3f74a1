"""The HTTP requests of one connection. Each is checked, and its bodies stream both ways."""

from contextlib import suppress
from http import HTTPStatus

import anyio
import h11
from anyio.abc import ByteStream

from sandboxd.base.errors import HostError
from sandboxd.base.report import Denials
from sandboxd.egress import ca_bundle
from sandboxd.egress.destination import Destination
from sandboxd.egress.inspection import Draft
from sandboxd.egress.names import Route
from sandboxd.egress.peer import Peer
from sandboxd.egress.redact import EchoRedactor, spellings
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.shared import Egress
from sandboxd.egress.traffic import Ledger
from sandboxd.egress.upstream import BAD_GATEWAY, Upstream, proxy_login, proxy_refusal
from sandboxd.egress.websocket import FrameRedactor
from sandboxd.egress.wire import BROKEN, Wire, splice


class Conversation:
    """`opened` is the inside of the client's TLS, and the host that it was opened for."""

    def __init__(
        self,
        wire: Wire,
        opened: tuple[ByteStream, Route] | None,
        to: Destination,
        upstream: Upstream,
        egress: Egress,
        ledger: Ledger,
        denials: Denials,
    ) -> None:
        self._wire, self._to, self._policy, self._upstream = wire, to, to.policy, upstream
        self._egress, self._ledger, self._denials = egress, ledger, denials
        self._client = Peer(opened[0] if opened else wire, h11.SERVER)
        self._tls_route = opened[1] if opened else None
        self._host: tuple[Route, Peer] | None = None
        self._method = b""

    async def run(self) -> None:
        try:
            while isinstance(request := await self._from_client(), h11.Request):
                self._method = request.method
                await self._exchange(request)
                if not self._client.start_over():
                    break
        except* Refusal as refusals:
            if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise
            await self._refuse(Refusal.first_of(refusals))

    async def _exchange(self, request: h11.Request) -> None:
        draft = Draft(request, self._to.likeliest)
        route = self._to.named(draft.host, "Host header")
        if self._tls_route and route != self._tls_route:
            raise Refusal(str(route), f"it is the Host header inside TLS to {self._tls_route}")
        inspected = self._policy.inspects(route.host, route.port)
        if inspected:
            draft.inspect(self._policy, route)
            await self._add_secrets(draft, route)
        proxy = None if self._tls_route else route.proxy
        if proxy:
            draft.headers += proxy_login(proxy)
            draft.masks |= spellings(proxy.credentials) - {b""}
        outgoing = draft.finish(route, absolute=proxy is not None)
        host = await self._connect(route)
        await host.send(outgoing)
        if inspected:
            self._ledger.request(route.host, route.port, draft.method, draft.path)

        redactor = EchoRedactor(draft.masks)
        async with anyio.create_task_group() as body:
            body.start_soon(self._send_body, host, not inspected)
            await self._return_response(host, route, redactor)
            body.cancel_scope.cancel()  # a host that answers early wants no more of it
        if host.http.their_state is h11.SWITCHED_PROTOCOL:
            first = self._client.http.trailing_data[0], host.http.trailing_data[0]
            frames = FrameRedactor(redactor) if draft.masks and inspected else None
            await splice(self._client.stream, host.stream, first, (None, frames))

    async def _add_secrets(self, draft: Draft, route: Route) -> None:
        secrets = self._policy.secrets_for(route.host, route.port)
        try:
            values = {secret: await self._egress.vault.value(secret) for secret in secrets}
        except HostError as error:
            raise Refusal(str(route), str(error), BAD_GATEWAY) from None
        if values:
            local = bool(route.addresses) and all(one.is_loopback for one in route.addresses)
            draft.add_secrets(values, route, in_clear=not (self._tls_route or local))

    async def _connect(self, route: Route) -> Peer:
        if self._host:
            last, host = self._host
            assert self._upstream.wire
            # A host that spoke out of turn has closed, or has lost count of the requests.
            spoke = self._upstream.wire.is_readable() or host.http.trailing_data[0]
            if last == route and not spoke and host.start_over():
                return host
            self._upstream.close()
        await self._upstream.connect(route, tunnel=self._tls_route is not None)
        if self._tls_route:
            try:
                private = ca_bundle.read_authorities(self._policy.authorities)
            except HostError as error:
                raise Refusal(str(route), str(error), BAD_GATEWAY) from None
            await self._upstream.start_tls(route, ca_bundle.client_context(private))
        self._host = route, Peer(self._upstream.stream, h11.CLIENT)
        return self._host[1]

    async def _from_client(self) -> h11.Event:
        try:
            return await self._client.next()
        except h11.RemoteProtocolError as error:
            if self._client.http.trailing_data[1]:
                raise ConnectionAbortedError from None  # it only went away
            hint = f"it sent what cannot be read as HTTP/1: {str(error).partition(':')[0]}"
            raise Refusal(str(self._tls_route or self._to.likeliest), hint, 400) from None

    async def _send_body(self, host: Peer, with_trailers: bool) -> None:
        while host.http.our_state is h11.SEND_BODY:
            event = await self._from_client()
            if isinstance(event, h11.EndOfMessage) and not with_trailers:
                event = h11.EndOfMessage()
            try:
                await host.send(event)
            except BROKEN:
                break  # its answer may say why
        else:
            # The host must learn of a client that stops waiting, or both would wait for long.
            if not self._client.http.trailing_data[0] and not await self._client.listen():
                await self._upstream.send_eof()
        self._wire.delivered = True

    async def _return_response(self, host: Peer, route: Route, redactor: EchoRedactor) -> None:
        while self._client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            try:
                event = await host.next()
                if isinstance(event, h11.Response) and event.status_code == 407 and route.proxy:
                    raise proxy_refusal(route, 407)
                await self._client.send(*self._masked(event, redactor))
            except h11.ProtocolError:
                if host.http.trailing_data[1]:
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


def _data(data: bytes) -> list[h11.Event]:
    """An empty chunk would end the body."""
    return [h11.Data(data=data)] if data else []
