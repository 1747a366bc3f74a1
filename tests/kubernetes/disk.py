"""The node's disk: the kubelet, and containerd's store with this checkout's image unpacked in it.

`python -m tests.kubernetes.disk` builds it, outside the sealed namespace, since it downloads. The
image is unpacked here because that would take the guest minutes.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from pathlib import Path

from docker.utils.build import exclude_paths

from tests.support import ROOT, engine, wait_until
from tests.support.toolbox import SYSTEM_CACHE, tool

IMAGE, PAUSE = "localhost/sandboxd:test", "localhost/pause:test"
BASE = "localhost/python:test"
BASE_PACKAGES = "python3,python3-venv,ca-certificates,libseccomp2,libstdc++6"
# Like the real one, it reaps the processes that it inherits.
PAUSE_COMMAND = 'CMD ["sh", "-c", "while :; do sleep 86400 & wait; done"]'


def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def sources():
    """What `docker build` would send from the checkout."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    names = exclude_paths(str(ROOT), [line for line in lines if not line.startswith("#")])
    return sorted(name for name in names if (ROOT / name).is_file())


def path():
    files = [*sources(), "tests/kubernetes/disk.py"]
    name = digest(tool("kubelet"), [(one, (ROOT / one).read_bytes()) for one in files])
    return SYSTEM_CACHE / f"node-{name}.img"


def base():
    archive = SYSTEM_CACHE / f"pod-base-{digest(BASE_PACKAGES)}/base.tar"
    if not archive.exists():
        engine.bootstrap(BASE_PACKAGES, archive)
    return archive


def write_context(directory):
    """The sources, and the wheels that pip will want."""
    for name in sources():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    run(
        *(sys.executable, "-m", "pip", "download", "--dest", directory / "wheels"),
        *("--python-version=3.11", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt"),
        *project["dependencies"],
        *project["optional-dependencies"]["otel"],
        *settings["build-system"]["requires"],
    )


def save_images(work, archive):
    write_context(context := work / "context")
    (work / "docker").mkdir()
    with engine.start("docker", work / "docker", bare=True) as builder, base().open("rb") as files:
        builder.load(BASE, files)
        builder.build(PAUSE, f"FROM {builder.bare_image}\nUSER 65535\n{PAUSE_COMMAND}")
        docker = ("docker", f"--host=unix://{builder.socket}")
        run(
            *(*docker, "build", "--network=none", f"--build-arg=BASE={BASE}"),
            "--build-arg=PIP_OPTIONS=--no-index --find-links wheels",
            *("-f", context / "images/daemon/Dockerfile", "-t", IMAGE, context),
        )
        run(*docker, "save", "--output", archive, IMAGE, PAUSE)


@contextmanager
def containerd(work, root):
    socket, config = work / "containerd.sock", work / "containerd.toml"
    unwanted = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
    config.write_text(f"version = 2\ndisabled_plugins = {unwanted}\n")
    command = ["containerd", f"--config={config}", f"--address={socket}", "--log-level=fatal"]
    command += [f"--root={root}", f"--state={work}/state"]
    with subprocess.Popen([*engine.APART, *command]) as process:
        try:
            wait_until(socket.exists)
            yield socket
        finally:
            process.terminate()


def main():
    if (disk := path()).exists():
        return
    print(f"Building images/daemon, and {disk} with it", flush=True)
    with tempfile.TemporaryDirectory(prefix="node-") as name:
        work = Path(name)
        save_images(work, archive := work / "images.tar")
        (root := work / "root").mkdir()
        shutil.copy(tool("kubelet"), root)
        with containerd(work, root / "containerd") as socket:
            ctr = ("ctr", f"--address={socket}", "--namespace=k8s.io")
            run("unshare", "--mount", *ctr, "images", "import", archive)
        for old in SYSTEM_CACHE.glob("node-*"):
            old.unlink()
        run("mkfs.ext4", "-q", "-d", root, draft := disk.with_suffix(".draft"), "4G")
        draft.replace(disk)


if __name__ == "__main__":
    main()
