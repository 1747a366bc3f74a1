"""What the chart renders, and what a real API server says to it. These need no node."""

import json
import re
import tomllib

import pytest

from tests.kubernetes.release import CHART, restricted_namespace
from tests.support import ROOT
from tests.support.daemon import Daemon

EVERY_VALUE = {
    "imagePullSecrets": [{"name": "registry"}],
    "listen": {"client_ca": "/run/secrets/callers/ca.crt", "search_path": ["/opt/tools/bin"]},
    "daemon": {"audit_max_size": 4_000_000_000},
    "dnsCacheSeconds": 0,
    "volume": {"storageClass": "fast"},
    "clusterNetworks": ["93.184.216.128/25", "2001:db8::/64"],
    "networkPolicy": {"egress": [{"ports": [{"port": 4318}]}]},
    "serviceAccount": {"mountToken": True},
    "podSecurityContext": {"runAsUser": None, "fsGroup": 2000},
    "env": [{"name": "https_proxy", "value": "http://proxy.test:3128"}],
    "podAnnotations": {"team": "tools"},
    "tolerations": [{"operator": "Exists"}],
}


def template(cluster, values, *options, check=True):
    given = json.dumps({"image": "example/sandboxd:1"} | values)
    return cluster.helm("template", "x", CHART, "--values=-", *options, input=given, check=check)


def rendered(cluster, values, name):
    text = template(cluster, values, f"--show-only=templates/{name}.yaml").stdout
    parse = ("create", "--dry-run=client", "--output=json", "--filename=-")
    return json.loads(cluster.kubectl(*parse, input=text).stdout)


def config(cluster, values):
    return rendered(cluster, values, "configmap")["data"]["sandboxd.toml"]


@pytest.fixture(scope="module")
def admit(cluster):
    """Asks the API server, in a namespace that enforces `restricted`. A warning is a failure."""
    cluster.apply(restricted_namespace("strict"))
    cluster.wait_until(lambda: cluster.get("api/v1/namespaces/strict/serviceaccounts")["items"])
    command = ("create", "--dry-run=server", "--warnings-as-errors", "--filename=-")
    return lambda text: cluster.kubectl("--namespace=strict", *command, input=text, check=False)


@pytest.mark.parametrize("values", [{}, EVERY_VALUE], ids=["defaults", "every value"])
def test_the_chart_is_admitted_under_restricted(cluster, admit, values):
    answer = admit(template(cluster, values, "--namespace=strict").stdout)
    assert answer.returncode == 0, answer.stderr
    assert set(re.findall(r"^[a-z]+", answer.stdout, re.MULTILINE)) == {
        *("configmap", "horizontalpodautoscaler", "networkpolicy"),
        *("poddisruptionbudget", "service", "statefulset"),
    }


def test_its_pod_is_admitted_and_a_privileged_one_is_not(cluster, admit):
    spec = rendered(cluster, {}, "statefulset")["spec"]["template"]["spec"]
    spec["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "state"}})
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, "spec": spec}
    assert (answer := admit(json.dumps(pod))).returncode == 0, answer.stderr
    spec["containers"][0]["securityContext"] |= {
        "privileged": True,
        "allowPrivilegeEscalation": True,
    }
    assert (
        'forbidden: violates PodSecurity "restricted:latest": privileged'
        in admit(json.dumps(pod)).stderr
    )


@pytest.mark.parametrize("values", [{}, EVERY_VALUE], ids=["defaults", "every value"])
def test_the_rendered_config_passes_check(cluster, values):
    with Daemon() as daemon:
        daemon.configure(config(cluster, values))
        checked = daemon.cli("check", daemon.dirs.config)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_config_is_kept_as_its_user_saved_it(cluster):
    text = '# "é" \\ {{ . }}\r\ntrust.combination = "deny"\r\n[tools.b]\r\n[tools.a]  # no newline'
    written = config(cluster, {"config": "\ufeff" + text})
    assert written.startswith(text + "\n")
    assert list(tomllib.loads(written)) == ["trust", "tools", "daemon", "listen"]


@pytest.mark.parametrize(
    ("pods", "hook"), [(1, None), (2, {"preStop": {"sleep": {"seconds": 30}}})]
)
def test_a_pod_delays_its_end_only_if_others_can_take_over(cluster, pods, hook):
    group = rendered(cluster, {"replicas": {"min": 1, "max": pods}}, "statefulset")
    assert group["spec"]["template"]["spec"]["containers"][0].get("lifecycle") == hook


def test_each_secret_that_the_config_names_is_mounted(cluster):
    text = """
        # file = "/run/secrets/unused/key"
        profiles.a.secrets.A.file = "/run/secrets/github.com/token"
        profiles.a.secrets.B.file = '/run/secrets/github.com/other'
        profiles.a.secrets.C.file = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    """
    values = {"config": text, "tlsSecret": "mine", "listen": EVERY_VALUE["listen"]}
    volumes = rendered(cluster, values, "statefulset")["spec"]["template"]["spec"]["volumes"]
    names = [one["secret"]["secretName"] for one in volumes if "secret" in one]
    assert sorted(names) == ["callers", "github.com", "mine"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"image": ""}, "set `image` to one that you built"),
        ({"replica": 3}, "'replica' not allowed"),
        ({"replicas": 3}, "at '/replicas': got number, want object"),
        ({"replicas": {"max": 1}}, "replicas.min is 2, which is above replicas.max"),
        ({"drainSeconds": "1m"}, "at '/drainSeconds': got string, want integer"),
        ({"clusterNetworks": ["10.0.0.1"]}, "at '/clusterNetworks/0'"),
        ({"networkPolicy": {"callers": []}}, "at '/networkPolicy/callers'"),
        ({"config": "sandboxd.toml"}, "--set-file config=FILE"),
        ({"config": "[daemon]\nparked = 1"}, "move its keys to the value `daemon`"),
        ({"listen": {"only_daemon": True}}, "the chart sets listen.only_daemon"),
    ],
)
def test_a_wrong_value_is_named(cluster, values, said):
    refused = template(cluster, values, check=False)
    assert refused.returncode
    assert said in refused.stderr


def test_the_chart_passes_lint_and_has_the_packages_version(cluster):
    cluster.helm("lint", "--strict", "--set=image=example/sandboxd:1", CHART)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
