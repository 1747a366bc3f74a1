"""A gateway in the test's own process, on a network namespace built as a sandbox's is.

The test gets sockets that belong to that namespace, so it can say byte by byte what a tool sends.
"""

import http.client
import socket
import ssl
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager, suppress

import dns.message
import dns.rcode
from anyio.from_thread import start_blocking_portal

from sandboxd.base.report import Denials
from sandboxd.config.config import parse
from sandboxd.egress import ca_bundle
from sandboxd.egress.gateway import Gateway, Listeners
from sandboxd.egress.shared import Egress
from sandboxd.parsing.addresses import parse_address
from tests.support import ROOT

PATIENCE = 60

_NAMESPACE = """
import ctypes, os, socket, subprocess, sys, tempfile
from sandboxd.launcher import PROGRAM
uid, gid = os.geteuid(), os.getegid()
assert ctypes.CDLL(None).unshare(0x70000000) == 0  # user, PID and network
for name, text in {"setgroups": "deny", "uid_map": f"0 {uid} 1", "gid_map": f"0 {gid} 1"}.items():
    with open(f"/proc/self/{name}", "w") as file:
        file.write(text)
control = socket.socket(fileno=0)
# As a container's PID 1, the launcher sets the network up on request.
with tempfile.TemporaryDirectory() as place, socket.socket(socket.AF_UNIX, 5) as door:
    door.bind(f"{place}/door")
    door.listen()
    init = subprocess.Popen([PROGRAM, f"{place}/door"])
    with door.accept()[0] as channel:
        channel.recv(16)
        channel.send(" ".join(["listen", *sys.argv[1:]]).encode())
        socket.send_fds(control, [b"."], socket.recv_fds(channel, 16, 128)[1])
while kind := control.recv(2):
    with socket.socket(*kind) as made:
        socket.send_fds(control, [b"."], [made.fileno()])
"""


@contextmanager
def open_bed(profile):
    config = parse(f"[profiles.default]\n{textwrap.dedent(profile)}", "sandboxd.toml")
    policy = config.profile("default", home="/nowhere", project=None).network
    with ExitStack() as stack:
        control, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-S", "-c", _NAMESPACE, *map(str, policy.ports)]
            stack.enter_context(subprocess.Popen(argv, stdin=theirs, cwd=ROOT))
        stack.enter_context(control)
        fds = socket.recv_fds(control, 1, 100)[1]
        dns, refusals, *tcp = (stack.enter_context(socket.socket(fileno=fd)) for fd in fds)
        portal = stack.enter_context(start_blocking_portal())
        bed = Bed(stack, control, portal, policy, portal.call(Egress, config))
        bed.listeners = Listeners(dns, refusals, tcp)
        serving = portal.start_task_soon(bed.gateway.serve, bed.listeners)
        stack.callback(serving.cancel)
        yield bed
        assert not serving.done(), serving.exception()


class Bed:
    def __init__(self, stack, control, portal, policy, egress):
        self._stack, self._control, self.portal = stack, control, portal
        self.policy, self.egress = policy, egress
        self._denials = Denials()
        self.gateway = Gateway(policy, self._denials, egress)

    def socket(self, family=socket.AF_INET, kind=socket.SOCK_STREAM):
        self._control.send(bytes([family, kind]))
        (fd,) = socket.recv_fds(self._control, 1, 1)[1]
        made = self._stack.enter_context(socket.socket(fileno=fd))
        made.settimeout(PATIENCE)
        return made

    def ask(self, name, kind="A"):
        """The records, or the name of the error."""
        with self.socket(kind=socket.SOCK_DGRAM) as client:
            client.sendto(dns.message.make_query(name, kind).to_wire(), ("127.0.0.53", 53))
            response = dns.message.from_wire(client.recv(512))
        if response.rcode():
            return dns.rcode.to_text(response.rcode())
        return [str(record) for records in response.answer for record in records]

    def connect(self, host, port):
        address = host if parse_address(host) else self.ask(host)[0]
        client = self.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        client.connect((address, port))
        return client

    def context(self):
        """Verifies strictly, against what the sandbox is given to trust."""
        bundle = self.egress.trust_files(self.policy)[ca_bundle.EXTRA].decode()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=bundle)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def tls(self, host, port):
        secured = self.context().wrap_socket(self.connect(host, port), server_hostname=host)
        return self._stack.enter_context(secured)

    def web(self, host, port, tls=False):
        """One connection, which is never made anew."""
        client = http.client.HTTPConnection(host, port)
        client.sock = self.tls(host, port) if tls else self.connect(host, port)
        client.auto_open = False
        return client

    def say(self, host, port, data):
        """All that comes back before the connection ends, in whatever way."""
        with suppress(ConnectionError), self.connect(host, port) as client:
            client.sendall(data)
            with suppress(OSError):
                client.shutdown(socket.SHUT_WR)
            return read_all(client)
        return b""

    def environment(self):
        return self.portal.call(self.gateway.environment)

    def denials(self):
        """{target: hint} since the last time."""
        self.portal.call(self.gateway.settle, self.listeners)
        return {denial.target: denial.hint for denial in self.portal.call(self._denials.drain)}

    def traffic(self):
        return self.portal.call(self.gateway.drain)


def read_all(client):
    data = b""
    with suppress(ConnectionError):
        while chunk := client.recv(65536):
            data += chunk
    return data


def fetch(client, path="/", method="GET", body=None, headers=()):
    """The response, with its body in `text`."""
    client.request(method, path, body, dict(headers))
    response = client.getresponse()
    response.text = response.read().decode()
    return response


def client_hello(server_name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=server_name).do_handshake()
    return outgoing.read()
