"""What the conformance suite runs for each scenario: a user of sandboxd.

`python -m tests.servers.remote.conformance_client URL`. SANDBOXD_TEST_DAEMON holds the variables
of a running daemon.
"""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil

import sandboxd
from sandboxd.config.toml_writer import toml_table
from tests.servers.remote.browser import log_in
from tests.support.mcp_host import Host

_SECRETS = {
    "client_secret": "client_secret",
    "private_key_pem": "private_key",
    "idp_id_token": "id_token",
}
_PLAIN = {
    "client_id": "client_id",
    "idp_client_id": "idp_client_id",
    "idp_token_endpoint": "idp_token_url",
}


def main(url):
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    env = json.loads(os.environ["SANDBOXD_TEST_DAEMON"])
    daemon, home = SimpleNamespace(env=env, project=env["HOME"]), Path(env["HOME"])
    name = re.sub(r"\W", "-", scenario)
    oauth = {ours: given[theirs] for theirs, ours in _PLAIN.items() if theirs in given}
    server = {"url": url, "profile": "p", "oauth": oauth, "secrets": {}}
    for theirs in given.keys() & _SECRETS.keys():
        (home / theirs).write_text(given[theirs])
        oauth[_SECRETS[theirs]], server["secrets"][theirs] = theirs, {"file": f"~/{theirs}"}
    if "cimd" in scenario:
        oauth["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"
    if "client-credentials" in scenario or "cross-app" in scenario:
        oauth["grant"] = "token_exchange" if "id_token" in oauth else "client_credentials"
    tables = toml_table("[profiles.p]", {"network": _authorization_servers(url)})
    tables += toml_table(f"[servers.{name}]", server | {"prefix": ""})
    Path(env["SANDBOXD_HOME"], "sandboxd.toml").write_text(tables)
    if scenario.startswith("auth/"):
        sys.exit(call_with_logins(daemon, name))
    accept = {"action": "accept", "content": {}}
    with Host(daemon, "--only", name, on_elicit=lambda _: accept) as host:
        for tool in host.tools():
            result = host.call(tool["name"], {"a": 1, "b": 2})
            assert not result.get("isError"), result


def call_with_logins(daemon, name):
    """Logs in when a call says to, at most twice. Returns what went wrong."""
    with sandboxd.Client(home=daemon.env["SANDBOXD_HOME"]) as client:
        for attempt in range(3):
            report = client.call("test-tool", {}).report
            if "sandboxd login" not in (report.reason or "") or attempt == 2:
                return report.reason
            if (done := log_in(daemon, name)).returncode:
                return done.stderr
    return None


def _authorization_servers(url):
    """The suite's are on loopback, which a profile must name. They are the suite's other ports."""
    suite = next(one for one in psutil.Process().parents() if one.net_connections())
    ports = {one.laddr.port for one in suite.net_connections() if one.status == "LISTEN"}
    return [f"localhost:{port}" for port in sorted(ports - {urlsplit(url).port})]


if __name__ == "__main__":
    main(sys.argv[-1])
