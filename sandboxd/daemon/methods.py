"""Binds each RPC of the protos to its handler.

To grpcio every method takes a stream of requests, so that it reads none on its own: it would do so
before the caller is checked, and never free that read if the caller cancels.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from sandboxd.base.errors import RequestError
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.functions import FunctionService
from sandboxd.daemon.requests import Context, Exchange
from sandboxd.daemon.service import Service
from sandboxd.daemon.trust_service import TrustService
from sandboxd.rpc.v1 import function_pb2, sandboxd_pb2, trust_pb2

_SERVICERS = {sandboxd_pb2: Service, trust_pb2: TrustService, function_pb2: FunctionService}


class Method(NamedTuple):
    service: str
    name: str
    path: str
    request: type[Message]
    streams_responses: bool  # then `serve` sends them itself, and returns None
    serve: Callable[[Exchange], Awaitable[Message | None]]


def methods(daemon: Daemon) -> Iterator[Method]:
    for module, make in _SERVICERS.items():
        (service,) = module.DESCRIPTOR.services_by_name.values()
        servicer = make(daemon)
        for method in service.methods:
            handler = getattr(servicer, method.name)
            yield Method(
                service.name,
                method.name,
                f"/{service.full_name}/{method.name}",
                getattr(module, method.input_type.name),
                method.server_streaming,
                handler if method.client_streaming else partial(_with_request, handler),
            )


class LocalService(grpc.GenericRpcHandler):
    """The RPCs of the Unix socket."""

    def __init__(self, daemon: Daemon) -> None:
        self._requests = daemon.requests
        self._methods = {method.path: self._method(method) for method in methods(daemon)}

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        return self._methods.get(details.method)

    def _method(self, method: Method) -> Any:
        async def serve(_: object, context: Context) -> Message | None:
            return await self._requests.handle(context, method.serve)

        bind = (
            grpc.stream_stream_rpc_method_handler
            if method.streams_responses
            else grpc.stream_unary_rpc_method_handler
        )
        return bind(serve, method.request.FromString, lambda one: one.SerializeToString())


async def _with_request(handler: Callable[[Any, Exchange], Any], exchange: Exchange) -> Any:
    if (request := await exchange.receive()) is None:
        raise RequestError("the request is missing")
    return await handler(request, exchange)
