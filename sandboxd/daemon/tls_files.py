"""The TCP listener's certificate, key and client authorities, read again when they change."""

import logging
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from sandboxd.base.errors import HostError, os_error_as
from sandboxd.base.events import event
from sandboxd.config.sections.listen import ListenSettings

log = logging.getLogger(__name__)


class TlsFiles:
    def __init__(self, settings: ListenSettings) -> None:
        self._settings = settings
        self._contents: object = None
        self._problem = ""

    def credentials(self) -> grpc.ServerCredentials:
        """Raises HostError."""
        first = self._if_changed()
        assert first
        return grpc.dynamic_ssl_server_credentials(
            first,
            self._for_next_connection,
            require_client_authentication=self._settings.client_ca is not None,
        )

    def _for_next_connection(self) -> grpc.ServerCertificateConfiguration:
        """On a thread of gRPC's. With None it keeps the last, as during a rotation half done."""
        found = None
        try:
            if found := self._if_changed():
                self._problem = ""
                event("certificate_loaded", path=self._settings.certificate)
        except HostError as error:
            if self._problem != str(error):
                self._problem = str(error)
                log.warning("the last certificate stays in use: %s", error)
        return found  # type: ignore[return-value]

    def _if_changed(self) -> grpc.ServerCertificateConfiguration | None:
        contents = self._read("certificate"), self._read("key"), self._read("client_ca")
        if contents == self._contents:
            return None
        self._contents = contents
        chain = self._certificates("certificate", contents[0])
        self._check_key(contents[1], chain[0])
        roots = self._certificates("client_ca", contents[2]) if self._settings.client_ca else []
        return grpc.ssl_server_certificate_configuration(
            [(contents[1], _pem(chain))], _pem(roots) or None
        )

    def _read(self, key: str) -> bytes:
        if not (path := getattr(self._settings, key)):
            return b""
        with os_error_as(HostError, f"listen.{key}: cannot read {path}"):
            return Path(path).expanduser().read_bytes().removeprefix(b"\xef\xbb\xbf")

    def _certificates(self, key: str, content: bytes) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(content)
        except ValueError:
            path = getattr(self._settings, key)
            raise HostError(f"listen.{key}: {path} holds no certificate in PEM form") from None

    def _check_key(self, content: bytes, certificate: x509.Certificate) -> None:
        where = f"listen.key: {self._settings.key}"
        try:
            key = load_pem_private_key(content, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise HostError(f"{where} holds no PEM private key without a password") from None
        if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
            raise HostError(f"{where} is of a kind that gRPC cannot use; make an RSA or P-256 key")
        if key.public_key() != certificate.public_key():
            raise HostError(f"{where} is not the key of {self._settings.certificate}")


def _pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(one.public_bytes(Encoding.PEM) for one in certificates)
