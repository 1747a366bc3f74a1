"""Over HTTP a client is whoever its token says."""

import json
import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from sandboxd.base.errors import DeniedError, HostError, UnauthenticatedError
from sandboxd.rpc.v1.trust_pb2 import AuthenticateRequest
from tests.gate.scenes import fresh, last_on_record, listing, server, service, stored_bytes, tool
from tests.support.mcp_host import MODERN, http_shim
from tests.support.mocks import HttpMock

CLIENTS = """
[clients.ci]
allow = ["run_shell"]
subjects = ["robot"]
[clients.admin]
allow = ["*"]
"""
ISSUER, AUDIENCE = "https://login.test", "https://tools.test/mcp"
KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
KEYS = json.dumps(
    {
        "keys": [
            jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "one"},
            jwt.algorithms.HMACAlgorithm.to_jwk("k" * 32, as_dict=True) | {"kid": "shared"},
        ]
    }
)


def oauth(keys):
    return f'{CLIENTS}[trust.oauth]\nissuer = "{ISSUER}"\naudience = "{AUDIENCE}"\nkeys = "{keys}"'


def signed(key=KEY, algorithm="ES256", kid="one", **changes):
    claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "robot", "scope": "openid sandboxd"}
    claims |= {"exp": time.time() + 600} | changes
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present, key, algorithm, headers={"kid": kid})


def authenticate(daemon, token):
    with service(daemon) as trust:
        return trust.Authenticate(AuthenticateRequest(token=token))


def test_a_token_names_its_client_is_stored_hashed_and_can_be_revoked(daemon):
    daemon.configure(CLIENTS)
    made = json.loads(daemon.cli("tokens", "create", "ci", "--expires", "1h", "--json").stdout)
    (offered,) = listing(daemon, token=made["token"], client="admin").tools_json
    assert json.loads(offered)["name"] == "run_shell"
    assert made["token"][-64:].encode() not in stored_bytes(daemon)
    assert made["id"] in daemon.cli("tokens").stdout
    for wrong in ("", made["token"][:-1], made["id"], signed()):
        with pytest.raises(UnauthenticatedError):
            listing(daemon, token=wrong, client="admin")

    daemon.configure("")
    with pytest.raises(DeniedError, match="unknown client"):
        listing(daemon, token=made["token"])
    daemon.configure(CLIENTS)
    assert daemon.cli("tokens", "revoke", made["id"]).returncode == 0
    with pytest.raises(UnauthenticatedError):
        listing(daemon, token=made["token"])
    assert "did you mean 'admin'" in daemon.cli("tokens", "create", "admn").stderr


def test_a_jwt_is_checked_for_signature_issuer_audience_expiry_and_scope(daemon, tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    daemon.configure(oauth(tmp_path / "keys"))
    first, refreshed = authenticate(daemon, signed()), authenticate(daemon, signed(jti="2"))
    assert (first.client, first.principal) == ("ci", refreshed.principal)
    assert authenticate(daemon, signed(scope=None, scp=["sandboxd"], aud=["x", AUDIENCE]))
    for token in (
        signed(OTHER_KEY),
        signed(kid="two"),
        signed(None, "none"),
        signed("k" * 32, "HS256"),
        signed("k" * 32, "HS256", "shared"),
        signed(iss="https://login.test.example"),
        signed(aud="https://tools.test"),
        signed(aud=None),
        signed(exp=time.time() - 1),
        signed(exp=None),
        signed(nbf=time.time() + 600),
        "a.b.c",
    ):
        with pytest.raises(UnauthenticatedError):
            authenticate(daemon, token)
    for token in (signed(scope="sandboxd-read"), signed(scope=None), signed(sub="admin")):
        with pytest.raises(DeniedError) as refusal:
            authenticate(daemon, token)
        assert not isinstance(refusal.value, UnauthenticatedError)


def test_keys_are_fetched_once_however_many_unknown_ones_are_named(daemon):
    with HttpMock({"/keys": lambda exchange: exchange.reply(KEYS.encode())}) as issuer:
        daemon.configure(oauth(issuer.url(path="/keys")))
        assert authenticate(daemon, signed()).client == "ci"
        for number in range(20):
            with pytest.raises(UnauthenticatedError):
                authenticate(daemon, signed(kid=str(number)))
        assert len(issuer.requests) <= 2
        daemon.configure(oauth(issuer.url(path="/not-keys")))
        with pytest.raises(HostError, match="cannot read the keys"):
            authenticate(daemon, signed())


def test_over_http_a_jwt_opens_the_door_and_is_not_passed_on(daemon, tmp_path):
    name, token = fresh("s"), signed()
    (tmp_path / "keys").write_text(KEYS)
    config = oauth(tmp_path / "keys").replace("run_shell", f"server:{name}")
    daemon.configure(server(name, [tool("echo")]) + config)
    meta = {
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    with http_shim(daemon) as url:

        def call(token, tool=f"{name}_echo"):
            headers = {
                "Authorization": f"Bearer {token}",
                "Accept": "application/json, text/event-stream",
                "MCP-Protocol-Version": MODERN,
                "Mcp-Method": "tools/call",
                "Mcp-Name": tool,
            }
            params = {"name": tool, "arguments": {}, "_meta": meta}
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            return httpx.post(url, json=body, headers=headers, timeout=60)

        echoed = call(token).text
        assert f'"{name} {{' in echoed
        assert token not in echoed
        assert last_on_record(daemon)["client"] == "ci"
        assert "-32602" in call(token, "run_shell").text
        assert call(signed(scope="other")).status_code == 403
        refused = call(signed(OTHER_KEY))
        path = "/.well-known/oauth-protected-resource/mcp"
        assert refused.status_code == 401
        assert f'"https://tools.test{path}"' in refused.headers["WWW-Authenticate"]
        metadata = httpx.get(url.removesuffix("/mcp") + path, timeout=60).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (AUDIENCE, [ISSUER])
    assert token.encode() not in stored_bytes(daemon)
