"""What guarding a project costs: a build, unpacking many files, and a call in a large tree."""

import io
import shutil
import tarfile
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.frame import sandboxed, spawn
from benchmarks.overhead import FUNCTION

MAKEFILE = "app: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -shared -o $@ $^\n"
UNGUARDED = '[profiles.unguarded]\nextends = "project"\nwrite_auto_run = true'
ENV = {"LC_ALL": "C", "PATH": "/usr/bin:/bin"}


def run(bench):
    with bench.daemon(UNGUARDED) as daemon, tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        for suite in (_build, _unpack, _large):
            (project := Path(top, suite.__name__)).mkdir()
            suite(bench, daemon, project)


def _compare(bench, daemon, project, what, script, at_most, rounds):
    """`script` gets a new number in $1 each time."""
    numbers = count()

    def argv():
        return ["sh", "-c", script, "sh", str(next(numbers))]

    def copy(name):
        """Or the daemon would search one contestant's files in another's turn."""
        return shutil.copytree(project, f"{project}-{name}")

    def inside(profile):
        client = daemon.client(project=copy(profile))
        return lambda: sandboxed(client, argv(), profile=profile, env=ENV)()

    outside = copy("outside")
    contestants = {
        "bare spawn": lambda: spawn(argv(), cwd=outside, env=ENV)(),
        "sandboxd": inside("project"),
        "with write_auto_run": inside("unguarded"),
    }
    times = bench.compare(f"{what}: `{script}`", contestants, rounds=rounds)
    bench.ratio(what, times, "bare spawn", at_most=at_most)


def _build(bench, daemon, project):
    if not (shutil.which("cc") and shutil.which("make")):
        return bench.absent("cc and make")
    (project / "Makefile").write_text(MAKEFILE)
    for file in range(bench.size(20, 2)):
        functions = (FUNCTION.format(n=20 * file + n) for n in range(20))
        (project / f"{file}.c").write_text("".join(["#include <stdio.h>", *functions]))
    script = "make -sB -j2 CFLAGS='-O2 -fPIC'"
    return _compare(bench, daemon, project, "build", script, 1.1, rounds=11)


def _unpack(bench, daemon, project):
    """The files are the standard library's sources, cut to 4 KiB."""
    texts = [path.read_bytes()[:4096] for path in Path(tarfile.__file__).parent.glob("*.py")]
    with tarfile.open(project / "files.tar.gz", "w:gz", compresslevel=1) as archive:
        for number in range(bench.size(20_000, 200)):
            member = tarfile.TarInfo(f"{number // 500}/{number // 20}/{number}.py")
            member.size = len(text := texts[number % len(texts)])
            archive.addfile(member, io.BytesIO(text))
    script = "mkdir $1; tar xzf files.tar.gz --no-same-owner --no-same-permissions -C $1"
    _compare(bench, daemon, project, "unpack", script, 1.5, rounds=9)


def _large(bench, daemon, project):
    (empty := project / "empty").mkdir()
    for number in range(0, bench.size(200_000, 500), 20):
        (directory := project / f"large/{number // 2000}/{number}").mkdir(parents=True)
        for file in range(20):
            (directory / f"{file}.txt").touch()
    contestants = {
        name: sandboxed(daemon.client(project=path), ["true"], profile="project")
        for name, path in (("an empty project", empty), ("sandboxd", project / "large"))
    }
    times = bench.compare("`true` among 200,000 files", contestants, rounds=7, calls=10, pause=0.05)
    bench.ratio("a large project", times, "an empty project", at_most=1.2)
