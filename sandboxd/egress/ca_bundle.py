"""Builds the CA bundles for a sandbox, in the formats that programs read."""

import hashlib
import re
import ssl
import struct
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from sandboxd.base.errors import HostError

Certificates = tuple[bytes, ...]  # each in DER

BUNDLE = "/etc/sandboxd-trust/bundle.pem"
EXTRA = "/etc/sandboxd-trust/extra.pem"
JAVA_STORE = "/etc/sandboxd-trust/java.jks"
VARIABLES = {
    "SSL_CERT_FILE": BUNDLE,  # OpenSSL, Python, httpx, Go, Ruby, uv
    "CURL_CA_BUNDLE": BUNDLE,
    "GIT_SSL_CAINFO": BUNDLE,
    "REQUESTS_CA_BUNDLE": BUNDLE,
    "PIP_CERT": BUNDLE,  # these two win over a file that the user's own settings name
    "npm_config_cafile": BUNDLE,
    "AWS_CA_BUNDLE": BUNDLE,
    "CARGO_HTTP_CAINFO": BUNDLE,
    "NODE_EXTRA_CA_CERTS": EXTRA,
    "DENO_CERT": EXTRA,
    "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={JAVA_STORE}",
}

_PEM = re.compile(f"{ssl.PEM_HEADER}[^-]+{ssl.PEM_FOOTER}")


def read_authorities(paths: Iterable[str]) -> Certificates:
    """Reads the certificates in PEM files, but no key beside them. Raises HostError."""
    certificates: list[bytes] = []
    for path in paths:
        try:
            certificates += _checked(tuple(_read(Path(path).expanduser())))
        except (ssl.SSLError, ValueError):
            raise HostError(f"authorities: {path} is not a file of PEM certificates") from None
        except OSError as error:
            raise HostError(f"authorities: cannot read {path}: {error.strerror}") from None
    return tuple(certificates)


@lru_cache(maxsize=16)
def _checked(certificates: Certificates) -> Certificates:
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates))
    return certificates


@lru_cache(maxsize=16)
def client_context(private: Certificates) -> ssl.SSLContext:
    """A TLS context that trusts this machine's CAs and the profile's."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it refuses many a company's CA; curl does not
    context.set_alpn_protocols(["http/1.1"])
    if private:
        context.load_verify_locations(cadata=b"".join(private))
    return context


@lru_cache(maxsize=16)
def files(extra: Certificates) -> dict[str, bytes]:
    everything = tuple(dict.fromkeys([*extra, *_system_authorities()]))
    return {BUNDLE: _pem(everything), EXTRA: _pem(extra), JAVA_STORE: _java_store(everything)}


def _system_authorities() -> list[bytes]:
    where = ssl.get_default_verify_paths()
    hashed = sorted(Path(where.capath).glob("*.[0-9]")) if where.capath else []
    paths = [Path(where.cafile), *hashed] if where.cafile else hashed
    return [certificate for path in paths if path.exists() for certificate in _read(path)]


def _read(path: Path) -> list[bytes]:
    return [ssl.PEM_cert_to_DER_cert(pem) for pem in _PEM.findall(path.read_text("latin-1"))]


def _pem(certificates: Certificates) -> bytes:
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates)).encode()


def _java_store(certificates: Certificates) -> bytes:
    """JKS: the one format whose certificates every Java reads without a password."""
    store = struct.pack(">III", 0xFEEDFEED, 2, len(certificates))
    for number, certificate in enumerate(certificates):
        # A trusted entry: its alias, its date, its type and its bytes.
        store += struct.pack(">IH6sQH5s", 2, 6, b"%06d" % number, 0, 5, b"X.509")
        store += struct.pack(">I", len(certificate)) + certificate
    salted = "changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store
    return store + hashlib.sha1(salted, usedforsecurity=False).digest()
