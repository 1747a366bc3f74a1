"""Other ways to run `true`, as contestants."""

import importlib.util
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

from benchmarks.frame import spawn
from tests.support import engine, toolbox

TRUE = "/usr/bin/true"
SYSTEM = [path for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.exists(path)]
# These take a hundred times longer than the rest, so they get one call a turn.
SLOW = ("sandbox-runtime", "docker run")


@contextmanager
def installed(bench, *names):
    """{name: contestant} of the named peers that this machine can run."""
    with ExitStack() as stack:
        found = {}
        for name in names:
            if contestant := _PEERS[name](stack):
                found[name] = contestant
            else:
                bench.absent(name)
        yield found


def _bubblewrap(_):
    if not (bwrap := shutil.which("bwrap")):
        return None
    argv = [bwrap, "--unshare-all", "--die-with-parent"]
    for path in SYSTEM:
        link = os.path.islink(path)
        argv += ["--symlink", os.readlink(path), path] if link else ["--ro-bind", path, path]
    return spawn([*argv, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", TRUE])


def _sandlock(stack):
    """In a process of its own: sandlock forks, and a fork of a gRPC client sometimes aborts."""
    if not importlib.util.find_spec("sandlock"):
        return None
    loop = (
        "import sys, sandlock\n"
        "for _ in sys.stdin:\n"
        f"    result = sandlock.Sandbox(fs_readable={SYSTEM}).run([{TRUE!r}])\n"
        "    print('ok' if result.success else result, flush=True)"
    )
    runner = Popen([sys.executable, "-c", loop], stdin=PIPE, stdout=PIPE, text=True)
    stack.enter_context(runner)

    def contestant():
        print(file=runner.stdin, flush=True)
        answer = runner.stdout.readline()
        assert answer == "ok\n", answer

    return contestant


def _sandbox_runtime(stack):
    command = [toolbox.find("node"), toolbox.find("srt")]
    if not all([*command, *map(shutil.which, ("bwrap", "socat", "rg"))]):
        return None
    home = stack.enter_context(tempfile.TemporaryDirectory())
    return spawn([*command, TRUE], cwd=home, env={"HOME": home, "PATH": os.environ["PATH"]})


def _docker_run(stack):
    if os.geteuid() or not all(map(shutil.which, ("docker", "dockerd", "busybox"))):
        return None
    run = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="engine-")))
    docker = stack.enter_context(engine.start("docker", run, bare=True))
    command = ["docker", "run", "--rm", "--network=none", docker.bare_image, "true"]
    return spawn(command, env=os.environ | docker.env)


_PEERS = {
    "bare spawn": lambda _: spawn([TRUE]),
    "bubblewrap": _bubblewrap,
    "sandlock": _sandlock,
    "sandbox-runtime": _sandbox_runtime,
    "docker run": _docker_run,
}
