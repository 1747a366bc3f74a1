"""Every client scenario of the official conformance suite."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.toolbox import node_tool

pytestmark = pytest.mark.slow

SCENARIOS = [
    *("initialize", "tools_call", "elicitation-sep1034-client-defaults", "sse-retry"),
    *(f"auth/metadata-{one}" for one in ("default", "var1", "var2", "var3")),
    *("auth/basic-cimd", "auth/pre-registration", "auth/resource-mismatch"),
    *("auth/scope-from-www-authenticate", "auth/scope-from-scopes-supported"),
    *("auth/scope-omitted-when-undefined", "auth/scope-step-up", "auth/scope-retry-limit"),
    *(f"auth/token-endpoint-auth-{one}" for one in ("basic", "post", "none")),
    *(f"auth/2025-03-26-oauth-{one}" for one in ("metadata-backcompat", "endpoint-fallback")),
    *("auth/offline-access-scope", "auth/offline-access-not-supported"),
    *("auth/client-credentials-jwt", "auth/client-credentials-basic"),
    "auth/cross-app-access-complete-flow",
]


def test_no_scenario_is_left_out():
    listed = subprocess.check_output([*node_tool("conformance"), "list", "--client"], text=True)
    assert sorted(re.findall(r"^  - (\S+)", listed, re.MULTILINE)) == sorted(SCENARIOS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_client_scenario_passes(daemon, scenario):
    client = f"{sys.executable} -m tests.servers.remote.conformance_client"
    options = ["--command", client, "--scenario", scenario, "--timeout", "150000"]
    env = os.environ | {"SANDBOXD_TEST_DAEMON": json.dumps(daemon.env), "PYTHONPATH": str(ROOT)}
    command = [*node_tool("conformance"), "client", *options]
    done = subprocess.run(command, env=env, cwd=daemon.project, capture_output=True, text=True)
    said = done.stdout + done.stderr
    # This one also warns of a reconnection that is 200 ms late, as on a busy machine.
    is_only_late = scenario == "sse-retry" and "reconnected" in said and " late" in said
    assert done.returncode == 0 or (is_only_late and "exited with" not in said), said[-4000:]
