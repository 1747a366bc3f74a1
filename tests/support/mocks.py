"""Stand-ins for remote hosts. Each is a context manager that serves from a thread.

    with HttpMock() as web:
        daemon.configure(f"[profiles.default]\\n{web.allow('api.test')}")
        assert daemon.run(["curl", web.url("api.test")]).stdout == b"hello\\n"
        assert web.requests[0].path == "/"

A mock listens on 127.0.0.1 and a free port. Pass `address=public_address()` for one that looks
like a public host, and can have port 80 or 443 to itself.
"""

import itertools
import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

from sandboxd.egress.certificate_authority import CertificateAuthority
from sandboxd.parsing.hostnames import endpoint
from tests.support.sealed import PUBLIC_NETWORK

_public = itertools.cycle(PUBLIC_NETWORK.hosts())


def public_address():
    return str(next(_public))


@cache
def authority():
    """Signs the certificates of TLS mocks."""
    return CertificateAuthority("mock")


def write_authority(directory):
    """Returns a PEM file, for a profile's `authorities` or a client's own option."""
    path = Path(directory, "mock-authority.pem")
    path.write_text(ssl.DER_cert_to_PEM_cert(authority().certificate))
    return path


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


class TcpMock(socketserver.ThreadingTCPServer):
    """Calls `serve(socket)` for each connection; under TLS, if `tls` lists the mock's names."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 512

    def __init__(self, serve=echo, *, address="127.0.0.1", port=0, tls=()):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), None)
        self.address, self.port = address, self.server_address[1]
        self.connections = 0
        self._serve = serve
        self._tls = authority().server_context(*tls) if tls else None

    def allow(self, *names):
        """The lines of a profile that lead these names here."""
        hosts = json.dumps([f"{name}:{self.port}" for name in names])
        fixed = ", ".join(f'"{name}" = "{self.address}"' for name in names)
        return f"network = {hosts}\nresolve = {{ {fixed} }}\n"

    def __enter__(self):
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                accepted = self.get_request()
                self.connections += 1
                self.process_request(*accepted)

    def finish_request(self, request, client_address):
        with suppress(OSError):
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as peer:
                self._serve(peer)


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


class Exchange(BaseHTTPRequestHandler):
    """What a route is given: the standard handler, with `body`, `reply` and `stream`."""

    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._dispatch

    def _dispatch(self):
        self.body = b"".join(self._read_body())
        target = self.requestline.split()[1]
        self.server.requests.append(Request(self.command, target, self.headers, self.body))
        self.server.routes.get(urlsplit(self.path).path, self.server.fallback)(self)

    def _read_body(self):
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            yield self.rfile.read(int(self.headers["Content-Length"] or 0))

    def reply(self, body=b"", status=200, headers=()):
        self._head(status, {"Content-Length": len(body), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, chunks, headers=()):
        self._head(200, {"Transfer-Encoding": "chunked", **dict(headers)})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class HttpMock(TcpMock):
    """`routes` maps a path to a function of an Exchange. Any other path says hello."""

    def __init__(self, routes=(), **options):
        super().__init__(lambda peer: Exchange(peer, ("", 0), self), **options)
        self.routes = dict(routes)
        self.requests = []

    def fallback(self, exchange):
        exchange.reply(b"hello\n")

    def url(self, host=None, path="/"):
        scheme = "https" if self._tls else "http"
        return f"{scheme}://{endpoint(host or self.address, self.port)}{path}"


class GitMock(HttpMock):
    """Serves /repo.git, made in `directory` with one commit of README, to fetch and push.

    With `authorization`, only to requests that have that header.
    """

    def __init__(self, directory, authorization=None, **options):
        super().__init__(**options)
        self._authorization = authorization
        self._env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": str(directory)}
        script = """
            git init -q -b main seed && cd seed && echo hello >README && git add README
            git -c user.name=mock -c user.email=mock@example.org commit -qm first
            git clone -q --bare . ../repo.git
        """
        subprocess.run(["sh", "-ec", script], cwd=directory, env=self._env, check=True)

    def fallback(self, exchange):
        if self._authorization not in (None, exchange.headers["Authorization"]):
            exchange.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
            return
        url = urlsplit(exchange.path)
        env = self._env | {
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": exchange.headers["Git-Protocol"] or "",
            "REMOTE_USER": "mock",
            "REQUEST_METHOD": exchange.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": exchange.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": exchange.headers["Content-Encoding"] or "",
        }
        done = subprocess.run(
            ["git", "http-backend"], input=exchange.body, env=env, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        exchange.reply(body, int(headers.pop("Status", "200")[:3]), headers)


class ProxyMock(TcpMock):
    """A company proxy. It alone knows `hosts`, {name: address}, and it dials nothing else.

    `heads` holds the first request of each connection.
    """

    def __init__(self, hosts, authorization=None, **options):
        super().__init__(self._carry, **options)
        self._hosts, self._authorization = hosts, authorization
        self.heads = []

    def _carry(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
            head += byte
        self.heads.append(head.decode())
        method, target, *_ = head.decode().split()
        url = urlsplit(target if "://" in target else f"//{target}")
        if self._authorization and f"Proxy-Authorization: {self._authorization}" not in str(head):
            client.sendall(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        elif url.hostname not in self._hosts:
            client.sendall(b"HTTP/1.1 503 Unknown\r\nContent-Length: 0\r\n\r\n")
        else:
            with socket.create_connection((self._hosts[url.hostname], url.port or 80)) as host:
                if method == "CONNECT":
                    client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                else:
                    host.sendall(head)
                _join(client, host)


def _join(one, other):
    """From one thread, since a TLS socket cannot be shared by two."""
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(65536)):
                return
            (other if source is one else one).sendall(data)
