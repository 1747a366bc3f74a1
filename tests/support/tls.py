"""Certificates and a daemon that listens on TCP, with its files mounted as Kubernetes does."""

import http.client
import ipaddress
import itertools
import os
import secrets
import shutil
import textwrap
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_ports = itertools.count(17443)


def free_port():
    """Each test process has a network namespace of its own."""
    return next(_ports)


def probe(address, port, path):
    connection = http.client.HTTPConnection(address, port, timeout=10)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read()


class Authority:
    def __init__(self, title="test authority"):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._title = title
        self.pem = self._sign(title, self._key, x509.BasicConstraints(ca=True, path_length=0))

    def issue(self, *names, days=1):
        """A certificate and its key, as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        alternatives = [
            x509.IPAddress(ipaddress.ip_address(name)) if name[0].isdigit() else x509.DNSName(name)
            for name in names
        ]
        certificate = self._sign("leaf", key, x509.SubjectAlternativeName(alternatives), days)
        return certificate, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    def _sign(self, title, key, extension, days=1):
        def name(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            name(self._title),
            name(title),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=3),
            now + timedelta(days=days),
        )
        signed = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(Encoding.PEM)


def mount_secret(directory, files):
    """As the kubelet does: each name is a link through `..data`, which is swapped whole."""
    version = directory / f"..{secrets.token_hex(4)}"
    version.mkdir(parents=True)
    for name, content in files.items():
        (version / name).write_bytes(content)
        (version / name).chmod(0o440)
        if not os.path.lexists(directory / name):
            (directory / name).symlink_to(f"..data/{name}")
    old = (directory / "..data").resolve()
    (directory / "..new").symlink_to(version.name)
    (directory / "..new").replace(directory / "..data")
    shutil.rmtree(old, ignore_errors=True) if old.name != "..data" else None


class Site:
    """The credentials of daemons behind one name, and of their client `app`."""

    def __init__(self, directory):
        self.directory, self.port, self.authority = directory, free_port(), Authority()
        self.token = secrets.token_hex(16)
        self.ca = directory / "ca.pem"
        self.ca.write_bytes(self.authority.pem)
        self.address = f"localhost:{self.port}"
        self.mount_certificate(*self.authority.issue("localhost", "pods.test"))
        self.mount_tokens(self.token + "\n")

    def mount_certificate(self, certificate, key):
        mount_secret(self.directory / "tls", {"tls.crt": certificate, "tls.key": key})

    def mount_tokens(self, text):
        mount_secret(self.directory / "tokens", {"app": text.encode()})

    def config(self, rest="", *, listen="", app='profiles = ["default"]\nallow = ["*"]', ip=1):
        return "\n".join(
            [
                "[listen]",
                f'address = "127.0.0.{ip}:{self.port}"',
                f'certificate = "{self.directory}/tls/tls.crt"',
                f'key = "{self.directory}/tls/tls.key"',
                listen,
                "[clients.app]",
                f'token_file = "{self.directory}/tokens/app"',
                app,
                textwrap.dedent(rest),
            ]
        )

    @property
    def options(self):
        return {"address": self.address, "token": self.token, "ca": self.ca}

    @property
    def env(self):
        return {f"SANDBOXD_{key.upper()}": str(value) for key, value in self.options.items()}
