"""Seals the network, and provides the cluster and the chart's release in it."""

import ctypes
import os
import subprocess

import pytest

from tests.support import sealed

CLONE_NEWNS = 0x20000

# First of all, while there is one thread. The mount namespace is for /etc/resolv.conf.
sealed.seal()
if ctypes.CDLL(None).unshare(CLONE_NEWNS):
    raise pytest.UsageError("these tests need root")
subprocess.run(["mount", "--make-rprivate", "/"], check=True)
for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[variable]

from tests.kubernetes.cluster import Cluster  # noqa: E402
from tests.kubernetes.release import Release  # noqa: E402
from tests.support import toolbox  # noqa: E402

if not toolbox.installed("kubernetes"):
    raise pytest.UsageError("`make test-kubernetes` installs their programs; it needs micromamba")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """With no node yet."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.start_control_plane()
        yield started


@pytest.fixture(scope="session")
def _installed(cluster):
    with Release(cluster) as installed:
        installed.install()
        cluster.start_node()
        yield installed


@pytest.fixture
def release(_installed):
    """Running on the node, as the last test left it. Starting pods is what takes the time."""
    _installed.wait_for_pods()
    yield _installed
    for pod in _installed.pods():
        print(log := _installed.kubectl("logs", pod, check=False).stdout)
        assert "Traceback" not in log
