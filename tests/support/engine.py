"""Private container engines, with images that need no registry.

Root's tests start their own. Other users' tests use those that root holds open for them:

    python -m tests.support.engine                          builds the base image, once
    python -m tests.support.engine --user NAME -- COMMAND   holds engines while COMMAND runs
"""

import argparse
import fcntl
import hashlib
import io
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import docker
import psutil
import pytest

from tests.support import need, sealed, wait_until
from tests.support.toolbox import SYSTEM_CACHE

SHARED = "SANDBOXD_TEST_ENGINES"
PACKAGES = "python3,ca-certificates,curl,gcc,git,libc6-dev,nodejs,procps"
CACHE = SYSTEM_CACHE / f"engines-{hashlib.sha256(PACKAGES.encode()).hexdigest()[:12]}"
BASE_TAR = CACHE / "base.tar"

# An engine dies with the tests, leaves no mount behind, and reaches no network.
APART = ["setpriv", "--pdeathsig=TERM", "unshare", "--net", "--mount"]
APART += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Engine:
    def __init__(self, kind, socket, process=None):
        self.socket, self.process = socket, process
        # A daemon fixes a name to one image, so two engines' images need two names.
        names = "localhost/sandboxd-test" + ("/podman" if kind == "podman" else "")
        self.image = f"{names}/base:latest"  # Debian with PACKAGES
        self.bare_image = f"{names}/busybox:latest"  # one static program, and no Python
        self.env = {"DOCKER_HOST": f"unix://{socket}"}
        self.config = f'[daemon]\nengine = "{socket}"\n'
        self.api = docker.APIClient(f"unix://{socket}", version="1.41", timeout=600)

    def profile(self, name="default", image=None):
        """The start of a profile's table. More of its keys can follow."""
        return f'[profiles.{name}]\nbackend = "container"\nimage = "{image or self.image}"\n'

    def build(self, tag, dockerfile, files=None):
        """Builds an image from a Dockerfile's text and {name: host path}, and returns its id."""
        context = _tar(files or {}, {"Dockerfile": dockerfile.encode()})
        steps = self.api.build(
            fileobj=context, custom_context=True, tag=tag, rm=True, network_mode="none", decode=True
        )
        for step in steps:
            assert "error" not in step, step
        return self.api.inspect_image(tag)["Id"]

    def containers_of(self, daemon):
        found = self.api.containers(all=True, filters={"label": "sandboxd.owner"})
        state = f"{daemon.dirs.state}/"
        return [one for one in found if one["Labels"]["sandboxd.owner"].startswith(state)]

    def answers(self):
        assert self.process.poll() is None, (self.socket.parent / "log").read_text()
        with suppress(OSError):
            return self.api.ping()

    def load(self, image, archive):
        try:
            self.api.inspect_image(image)
        except docker.errors.NotFound:
            repository, _, tag = image.partition(":")
            self.api.import_image_from_data(archive, repository, tag, ['CMD ["/bin/sh"]'])
            self.api.inspect_image(image)

    def remove_containers(self):
        for container in self.api.containers(all=True):
            with suppress(docker.errors.APIError):
                self.api.remove_container(container["Id"], force=True, v=True)


@pytest.fixture(scope="session")
def engine():
    """Docker."""
    yield from _provide("docker")


@pytest.fixture(scope="session")
def podman():
    yield from _provide("podman")


def _provide(kind):
    if shared := os.environ.get(SHARED):
        yield Engine(kind, Path(shared) / kind / "engine.sock")
    elif os.geteuid():
        pytest.skip("only root can start an engine; see tests/support/engine.py")
    else:
        need("dockerd" if kind == "docker" else kind)
        if not BASE_TAR.exists():
            pytest.skip("the base image is not built; `make base-image` builds it")
        with tempfile.TemporaryDirectory(prefix="engine-") as run, start(kind, Path(run)) as own:
            yield own


@contextmanager
def start(kind, run, *, bare=False, settings=None):
    """An engine whose socket is in the directory `run`.

    A `bare` one has only `bare_image`, and keeps its data in `run`. `settings` are dockerd's.
    """
    (run / "daemon.json").write_text(json.dumps(settings or {}))
    with ExitStack() as stack:
        data = run / "data" if bare else stack.enter_context(_free_storage(kind))
        cgroup = f"sandboxd-tests-{os.getpid()}-{run.name}"
        stack.callback(_remove_cgroups, cgroup)
        command = _COMMANDS[kind](run, data, cgroup)
        with (run / "log").open("w") as log:
            process = subprocess.Popen(
                [*APART, *command],
                env={"PATH": "/usr/sbin:/usr/bin", "CONTAINERS_CONF": f"{run}/containers.conf"},
                cwd=run,  # Podman's monitor leaves a file where it runs
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        started = Engine(kind, run / "engine.sock", process)
        stack.callback(started.api.close)
        wait_until(started.answers)
        if not bare:
            started.remove_containers()  # of a run that was killed
        started.load(started.bare_image, _busybox())
        if not bare:
            with BASE_TAR.open("rb") as archive:
                started.load(started.image, archive)
        try:
            yield started
        finally:
            with suppress(OSError):  # a test may have stopped it
                started.remove_containers()
                started.api.prune_images()


def _dockerd(run, data, cgroup):
    # After a kill, dockerd would wait for a containerd that is dead and not yet reaped.
    (run / "exec/containerd/containerd.pid").unlink(missing_ok=True)
    return [
        *("dockerd", f"--config-file={run}/daemon.json", f"--host=unix://{run}/engine.sock"),
        *(f"--data-root={data}", f"--exec-root={run}/exec", f"--pidfile={run}/pid"),
        *("--iptables=false", "--bridge=none", "--ip-forward=false", "--ip-masq=false"),
        # A relative parent keeps the containers beneath our own cgroup.
        *("--exec-opt=native.cgroupdriver=cgroupfs", f"--cgroup-parent={cgroup}"),
    ]


def _podman(run, data, cgroup):
    # Podman makes its cgroups at the root, so it is shown a cgroup of ours as the root.
    enter, remount = [], []
    for mount, own in own_cgroups():
        (own / cgroup).mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            with suppress(FileNotFoundError):
                (own / cgroup / name).write_text((own / name).read_text())
        enter.append(f"echo $$ >{shlex.quote(str(own / cgroup))}/cgroup.procs")
        remount += [f"umount {mount}", f"mount {_mount_options(mount)} cgroup {mount}"]
    (run / "containers.conf").write_text(
        '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n'
        '[engine]\nlock_type = "file"\n'
    )
    service = [
        *("podman", f"--root={data}/root", "--runroot=/run/engine", "--tmpdir=/run/engine/tmp"),
        *("--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=file"),
        *("system", "service", "--time=0", f"unix://{run}/engine.sock"),
    ]
    inner = "; ".join([*remount, "mount -t tmpfs run /run", f"exec {shlex.join(service)}"])
    return ["sh", "-ec", "; ".join([*enter, f"exec unshare --cgroup sh -ec {shlex.quote(inner)}"])]


_COMMANDS = {"docker": _dockerd, "podman": _podman}


@contextmanager
def _free_storage(kind):
    """Storage that keeps its images between runs. One engine has it at a time."""
    for number in itertools.count():
        with (CACHE / f"{kind}-{number}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield CACHE / f"{kind}-{number}"
            return


def own_cgroups():
    """Each hierarchy's mount point, and this process's cgroup in it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        mount = Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified")
        mount = mount if mount.exists() else mount.parent
        yield mount, Path(f"{mount}{path}")


def _mount_options(mount):
    found = next(m for m in psutil.disk_partitions(all=True) if m.mountpoint == str(mount))
    return f"-t {found.fstype} -o {found.opts}"


def _remove_cgroups(name):
    for _, own in own_cgroups():
        for directory, _, _ in os.walk(own / name, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)


def _busybox():
    program = need("busybox")
    applets = subprocess.check_output([program, "--list"], text=True).split()
    links = {f"bin/{applet}": "busybox" for applet in applets if applet != "busybox"}
    return _tar({"bin/busybox": Path(program).resolve()}, links=links)


def _tar(paths, contents=None, links=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path in paths.items():
            archive.add(path, name)
        for name, content in (contents or {}).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    buffer.seek(0)
    return buffer


def _build_base():
    if BASE_TAR.exists() or os.geteuid():
        return
    if not all(map(shutil.which, ("mmdebstrap", "dockerd", "podman", "busybox"))):
        print("No mmdebstrap, dockerd, podman or busybox here: container tests will be skipped.")
        return
    print(f"Building the tests' base image in {CACHE}", flush=True)
    bootstrap(PACKAGES, BASE_TAR)


def bootstrap(packages, archive):
    """Writes the root file system of a Debian with these packages."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    draft = archive.with_name(f"draft-{os.getpid()}.tar")
    unwanted = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale")]
    sources = Path("/etc/apt/sources.list.d").glob("debian.sources")
    options = ["--quiet", "--variant=essential", f"--include={packages}", *unwanted]
    subprocess.run(["mmdebstrap", *options, "bookworm", draft, *sources], check=True)
    draft.replace(archive)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.engine")
    parser.add_argument("--user", help="who may use the engines")
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()
    _build_base()
    if not options.command:
        return 0
    with tempfile.TemporaryDirectory(prefix="engines-") as shared, ExitStack() as stack:
        for kind in _COMMANDS:
            (run := Path(shared) / kind).mkdir()
            started = stack.enter_context(start(kind, run))
            shutil.chown(started.socket, options.user or 0)
        shutil.chown(shared, options.user or 0)
        command = [sys.executable, "-I", sealed.__file__, *options.command]
        return subprocess.run(command, env=os.environ | {SHARED: shared}).returncode


if __name__ == "__main__":
    sys.exit(main())
