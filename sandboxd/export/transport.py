"""Sends one OTLP request, over HTTP or gRPC.

The SDK's own exporters drop a batch after a few tries. Here a failure is the caller's to retry.
"""

import gzip
import os
from pathlib import Path
from urllib.parse import urlsplit

import urllib3

from sandboxd.base.errors import HostError
from sandboxd.config.sections.export import ExportSettings
from sandboxd.parsing.hostnames import endpoint
from sandboxd.policy.proxy import Proxy

_SECONDS = 10
_MAX_ANSWER = 65536
_NO_PROXY = ("grpc.enable_http_proxy", 0)


class TooLargeError(HostError):
    """The collector wants smaller batches."""


class Http:
    def __init__(self, settings: ExportSettings, signal: str) -> None:
        self._url = f"{settings.otlp}/v1/{signal}"
        self._headers = settings.headers | {
            "Content-Type": "application/x-protobuf",
            "Content-Encoding": "gzip",
        }
        authority = settings.authority and os.path.expanduser(settings.authority)
        self._pool = urllib3.PoolManager(ca_certs=authority)
        if settings.proxy:
            proxy = Proxy.parse(settings.proxy)
            login = {"Proxy-Authorization": f"Basic {proxy.credentials.decode()}"}
            self._pool = urllib3.ProxyManager(
                f"{'https' if proxy.tls else 'http'}://{endpoint(proxy.hostname, proxy.port)}",
                proxy_headers=login if proxy.credentials else None,
                ca_certs=authority,
            )

    def post(self, body: bytes) -> bytes:
        try:
            response = self._pool.request(
                "POST",
                self._url,
                body=gzip.compress(body, 1),
                headers=self._headers,
                timeout=_SECONDS,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            answer = response.read(_MAX_ANSWER)
            if not response.closed:
                response.close()
            response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise HostError(f"cannot reach {self._url}: {error.__cause__ or error}") from None
        if not 200 <= response.status < 300:
            kind = TooLargeError if response.status == 413 else HostError
            raise kind(f"{self._url} answered {response.status} {response.reason}")
        content = response.headers.get("Content-Type", "")
        if "html" in content:  # as a hotel's network answers
            raise HostError(f"{self._url} answered with a web page, so it is not a collector")
        return answer if "protobuf" in content else b""


class Grpc:
    def __init__(self, settings: ExportSettings, signal: str) -> None:
        import grpc

        url = urlsplit(settings.otlp or "")
        self._target = url.netloc if url.port else f"{url.netloc}:4317"
        self._headers = tuple((name.lower(), value) for name, value in settings.headers.items())
        options: list[tuple[str, object]] = [("grpc.max_reconnect_backoff_ms", 5000)]
        options += [("grpc.http_proxy", settings.proxy) if settings.proxy else _NO_PROXY]
        if url.scheme == "https":
            roots = settings.authority and Path(settings.authority).expanduser().read_bytes()
            credentials = grpc.ssl_channel_credentials(roots or None)
            self._channel = grpc.secure_channel(self._target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(self._target, options)
        name = "trace" if signal == "traces" else signal
        self._method = f"/opentelemetry.proto.collector.{name}.v1.{name.title()}Service/Export"

    def post(self, body: bytes) -> bytes:
        import grpc

        try:
            call = self._channel.unary_unary(self._method)  # type: ignore[var-annotated]
            return bytes(call(body, timeout=_SECONDS, metadata=self._headers))
        except grpc.RpcError as error:
            is_large = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            kind = TooLargeError if is_large else HostError
            raise kind(f"{self._target}: {error.code().name}: {error.details()}") from None
