"""The chart, installed as docs/kubernetes.md says."""

import base64
import gzip
import json
import secrets
from contextlib import ExitStack

import sandboxd
from tests.kubernetes.cluster import DNS_CACHE_SECONDS, HOST, is_ready
from tests.kubernetes.disk import IMAGE
from tests.support import ROOT
from tests.support.mocks import HttpMock

CHART = ROOT / "charts/sandboxd"
NAMESPACE = "tools"
SERVICE = f"sandboxd.{NAMESPACE}.svc.cluster.local"

CONFIG = """
[clients.app]
token_file = "/run/secrets/sandboxd-tokens/app"
allow = ["run_shell", "run_python"]
profiles = ["default", "everything", "web", "cluster"]

[profiles.default]
limits = { time = "5m", cpu_time = "5m" }  # emulation is slow

[profiles.everything]
read = ["/run", "/var", "/config", "/state"]

[profiles.web]
network = ["*:443", "*:7443", "*:10250"]

[profiles.cluster]
extends = "web"
internal_hosts = ["*.cluster.local", "node.test"]
"""
EXPORT = f"""
[export]
otlp = "http://{HOST}:4318"
signals = ["events"]
"""
VALUES = {
    "image": IMAGE,
    "config": CONFIG,
    "daemon": {"parked": 0},
    "replicas": {"min": 2, "max": 2},
    "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    "dnsCacheSeconds": DNS_CACHE_SECONDS,
}


def restricted_namespace(name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def _secret(name, files):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "data": {key: base64.b64encode(content).decode() for key, content in files.items()},
    }


class Release(ExitStack):
    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.values = cluster, VALUES
        self.options = {"address": f"{SERVICE}:7443", "ca": cluster.directory / "ca.crt"}
        routes = {"/v1/logs": lambda exchange: exchange.reply()}
        self._collector = self.enter_context(HttpMock(routes, address=HOST, port=4318))

    def install(self):
        certificate, key = self.cluster.authority.issue(SERVICE, f"*.{SERVICE}")
        self.cluster.apply(
            restricted_namespace(NAMESPACE),
            _secret("sandboxd-tls", {"tls.crt": certificate, "tls.key": key}),
        )
        self.replace_token()
        self.upgrade()

    def replace_token(self):
        self.options["token"] = secrets.token_hex()
        self.cluster.apply(_secret("sandboxd-tokens", {"app": self.options["token"].encode()}))

    def upgrade(self, **changes):
        self.values = self.values | changes
        command = ("upgrade", "--install", "sandboxd", CHART, f"--namespace={NAMESPACE}")
        self.cluster.helm(*command, "--values=-", input=json.dumps(self.values))

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(f"--namespace={NAMESPACE}", *arguments, **options)

    def pods(self):
        found = self.cluster.get(f"api/v1/namespaces/{NAMESPACE}/pods")["items"]
        return {pod["metadata"]["name"]: pod for pod in found}

    def wait_for_pods(self):
        """Until as many as the values ask for are ready and up to date, and no other is left."""

        def settled():
            group = self.cluster.get(f"apis/apps/v1/namespaces/{NAMESPACE}/statefulsets/sandboxd")
            pods = self.pods().values()
            return (
                group["status"].get("observedGeneration") == group["metadata"]["generation"]
                and len(pods) == self.values["replicas"]["max"]
                and all(
                    is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in pods
                )
                and {pod["metadata"]["labels"]["controller-revision-hash"] for pod in pods}
                == {group["status"]["updateRevision"]}
            )

        self.cluster.wait_until(settled)

    def inside(self, pod, *argv):
        """The output of a command in the daemon's container, with no sandbox."""
        return self.kubectl("exec", pod, "--container=sandboxd", "--", *argv).stdout

    def record(self, pod):
        """{call's id: outcome}."""
        lines = self.inside(pod, "sandboxd", "audit", "--json").splitlines()
        return {call["call_id"]: call["outcome"] for call in map(json.loads, lines)}

    def is_exported(self, call_id):
        return any(
            call_id.encode() in gzip.decompress(one.body) for one in self._collector.requests
        )

    def client(self):
        return sandboxd.Client(**self.options)
