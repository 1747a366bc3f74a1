"""A real cluster: the control plane and CoreDNS in the sealed namespace, and one node in the guest.

A kubelet changes sysctls and cgroups, so it runs nowhere else. A tap device joins the two, and the
tests call the pods over it.
"""

import base64
import json
import os
import secrets
import signal
import subprocess
import time
from contextlib import ExitStack

import requests

from tests.kubernetes import disk
from tests.support import ROOT
from tests.support.tls import Authority
from tests.support.toolbox import tool

HOST, NODE, PODS = "10.0.0.1", "10.0.0.2", "10.244.0.0/24"
# These look public, as on some clouds. They are in sealed.PUBLIC_NETWORK, so they lead to this side
# with no kube-proxy.
SERVICES, API, DNS = "93.184.216.128/25", "93.184.216.129", "93.184.216.138"
OUTSIDE, OUTSIDE_NAME = "93.184.216.10", "outside.test"
PATIENCE = 600

# With no systemd, whose start would take as long as the pods'.
KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off net.ifnames=0 "
    "cryptomgr.notests norandmaps init_on_alloc=0 audit=0 "
    'init=/bin/bash -- -c "modprobe 9pnet_virtio; mount /share; . /share/node"'
)
CONTAINERD = f"""
version = 2
root = "/node/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{disk.PAUSE}"
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "/share/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"""
CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [DNS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "tlsCertFile": "/share/kubelet.crt",
    "tlsPrivateKeyFile": "/share/kubelet.key",
    # Emulation is slow, so it does no more than it must.
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "runtimeRequestTimeout": "5m",
}
DNS_CACHE_SECONDS = 5
COREFILE = f""". {{
    bind {DNS}
    hosts {{
        {OUTSIDE} {OUTSIDE_NAME}
        {NODE} node.test
        fallthrough cluster.local
    }}
    kubernetes cluster.local {{
        kubeconfig kubeconfig test
        ttl {DNS_CACHE_SECONDS}
    }}
    cache {DNS_CACHE_SECONDS}
}}
"""


def sh(*argv, check=True, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Cluster(ExitStack):
    """Its files and logs are in `directory`. It needs a mount namespace of this process's own."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.kubeconfig = directory, directory / "kubeconfig"
        self.authority, self._token, self._processes = Authority(), secrets.token_hex(), {}

    def kubectl(self, *arguments, **options):
        cache = f"--cache-dir={self.directory}/cache"
        return sh(tool("kubectl"), f"--kubeconfig={self.kubeconfig}", cache, *arguments, **options)

    def helm(self, *arguments, **options):
        env = {"HOME": str(self.directory), "KUBECONFIG": str(self.kubeconfig)}
        return sh(tool("helm"), *arguments, env=env, **options)

    def get(self, path):
        """Not with kubectl, whose starts would take the CPU from the guest."""
        headers = {"Authorization": f"Bearer {self._token}"}
        ca = str(self.directory / "ca.crt")
        answer = requests.get(
            f"https://{HOST}/{path}", headers=headers, verify=ca, timeout=PATIENCE
        )
        answer.raise_for_status()
        return answer.json()

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "--filename=-", input=json.dumps(listed))

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            for name, process in self._processes.items():
                assert process.poll() is None, (self.directory / f"{name}.log").read_text()[-3000:]
            assert time.monotonic() < deadline, self.kubectl("events", "--all-namespaces").stdout
            time.sleep(1)
        return value

    def start_control_plane(self):
        for command in (
            "tuntap add node mode tap",
            f"address add {HOST}/24 dev node",
            "link set node up",
            f"route add {PODS} via {NODE}",
        ):
            sh("ip", *command.split())
        certificate, key = self.authority.issue(HOST, API)
        self._write({"ca.crt": self.authority.pem, "api.crt": certificate, "api.key": key})
        self._write_kubeconfig()
        self._start("etcd", tool("etcd"), "--data-dir=etcd", "--unsafe-no-fsync")
        self._start_program(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            *("--secure-port=443", f"--advertise-address={HOST}"),
            *("--tls-cert-file=api.crt", "--tls-private-key-file=api.key"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-cluster-ip-range={SERVICES}", "--service-account-issuer=https://test"),
            *("--service-account-key-file=api.crt", "--service-account-signing-key-file=api.key"),
            *("--kubelet-preferred-address-types=InternalIP", "--allow-privileged"),
        )
        self.wait_until(lambda: self.kubectl("get", "--raw=/readyz", check=False).stdout == "ok")
        alone = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
        self._start_program("kube-scheduler", *alone)
        self._start_program(
            "kube-controller-manager", *alone, "--root-ca-file=ca.crt",
            "--node-monitor-grace-period=10m", "--flex-volume-plugin-dir=plugins",
        )  # fmt: skip
        self._write({"Corefile": COREFILE})
        self._start_program("coredns")
        self._write({"resolv.conf": f"nameserver {DNS}\n"})
        sh("mount", "--bind", self.directory / "resolv.conf", "/etc/resolv.conf")
        self.callback(sh, "umount", "/etc/resolv.conf")

    def start_node(self):
        image = disk.path()
        assert image.exists(), "`make test-kubernetes` builds the node's disk"
        certificate, key = self.authority.issue(NODE)
        files = {
            "node": (ROOT / "tests/kubernetes/node").read_text(),
            "addresses": f"HOST={HOST} NODE={NODE}",
            "containerd.toml": CONTAINERD,
            "cni/pods.conflist": json.dumps(CNI),
            "kubelet.json": json.dumps(KUBELET),
            "kubeconfig": self.kubeconfig.read_text(),
            "kubelet.crt": certificate,
            "kubelet.key": key,
        }
        self._write({f"share/{name}": content for name, content in files.items()})
        self._start(
            *("guest", ROOT / "tests/vm/boot", self.directory / "share", "-m", "3072"),
            *("-append", KERNEL_ARGUMENTS),
            *("-drive", f"file={image},format=raw,if=virtio,snapshot=on"),
            *("-netdev", "tap,id=node,ifname=node,script=no,downscript=no"),
            *("-device", "virtio-net-pci,netdev=node,romfile="),
        )
        self.apply(*_storage())
        self.wait_until(lambda: any(map(is_ready, self.get("api/v1/nodes")["items"])))

    def _write(self, files):
        for name, content in files.items():
            (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def _write_kubeconfig(self):
        self._write({"tokens.csv": f"{self._token},admin,admin,system:masters\n"})
        authority = base64.b64encode(self.authority.pem).decode()
        entries = {
            "cluster": {"server": f"https://{HOST}", "certificate-authority-data": authority},
            "user": {"token": self._token},
            "context": {"cluster": "test", "user": "test"},
        }
        config = {f"{kind}s": [{"name": "test", kind: one}] for kind, one in entries.items()}
        config |= {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
        self.kubeconfig.write_text(json.dumps(config))

    def _start_program(self, name, *arguments):
        self._start(name, tool(name), *arguments)

    def _start(self, name, *argv):
        with (self.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig=TERM", *argv],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes[name] = process
        self.callback(process.wait)
        self.callback(_kill_group, process)


def _kill_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def is_ready(pod_or_node):
    conditions = pod_or_node["status"].get("conditions", ())
    return any((one["type"], one["status"]) == ("Ready", "True") for one in conditions)


def _storage():
    """A default storage class, with directories of the node for volumes."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    yield {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "local", "annotations": default},
        "provisioner": "kubernetes.io/no-provisioner",
    }
    anywhere = [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]
    for number in range(10):
        yield {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": f"volume-{number}"},
            "spec": {
                "storageClassName": "local",
                "capacity": {"storage": "10Gi"},
                "accessModes": ["ReadWriteOnce"],
                "local": {"path": f"/node/volumes/{number}"},
                "nodeAffinity": {"required": {"nodeSelectorTerms": anywhere}},
            },
        }
