import ssl
import subprocess
from contextlib import suppress

import pytest

from sandboxd.egress import ca_bundle
from tests.support import need


def handshake(context, certificate, key):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate, key)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = context.wrap_bio(down, up, server_hostname="a.test"), server.wrap_bio(up, down, True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()["subjectAltName"]


def test_a_plain_company_ca_is_trusted_where_python_checks_strictly(tmp_path, monkeypatch):
    """It has no key usage, as `openssl req -x509` makes it."""
    new = f"{need('openssl')} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"""
        {new} -subj /CN=ca -keyout ca.key -out ca.pem
        {new} -subj /CN=a -keyout a.key -out a.pem -CA ca.pem -CAkey ca.key \\
            -addext subjectAltName=DNS:a.test -addext basicConstraints=CA:FALSE
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    usual, files = ssl.create_default_context, (tmp_path / "a.pem", tmp_path / "a.key")

    def strict(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(strict(cafile=tmp_path / "ca.pem"), *files)
    monkeypatch.setattr(ssl, "create_default_context", strict)
    context = ca_bundle.client_context(ca_bundle.read_authorities((str(tmp_path / "ca.pem"),)))
    assert handshake(context, *files) == (("DNS", "a.test"),)
