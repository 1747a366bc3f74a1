"""The same seeded operations, through an overlay and directly, leave the same tree."""

import random
import shutil
import subprocess

import pytest

from sandboxd.changes import apply
from sandboxd.changes.store import ChangeStore, remove
from tests.changes.test_overlay import snapshot
from tests.support.mcp_host import Host, report

# Hard links are left out: an overlay gives each name a copy of its own. Modes keep the owner's
# rights, since root outside would ignore their absence.
OPERATIONS = [
    "echo {n} >{a}",
    "echo {n} >>{a}",
    r"printf '\000\377{n}' >{a}",
    ": >{a}",
    "mkdir -p {a}",
    "rm -rf {a}",
    "rm -rf {a} && mkdir {a} && echo {n} >{a}/x",
    "rm -rf {a} && echo {n} >{a}",
    "test -e {b} || mv -T {a} {b}",
    "test -f {a} && mv -T {a} {b}",
    "test -e {b} || cp -RP {a} {b}",
    "ln -sfT nowhere/{n} {a}",
    "chmod 7{mode} {a}",
]


def script(chance, length):
    def path():
        return "/".join(chance.choices("xyz", k=chance.choice([1, 2, 2, 3])))

    lines = [
        chance.choice(OPERATIONS).format(
            a=path(), b=path(), n=chance.randrange(100), mode=chance.choice(["00", "50", "55"])
        )
        for _ in range(length)
    ]
    return "umask 022\n" + "\n".join(f"({line}) 2>/dev/null" for line in lines) + "\ntrue"


@pytest.fixture(scope="module")
def shim(_shared_daemon):
    with Host(_shared_daemon) as host:
        yield host


@pytest.mark.parametrize("seed", range(12))
def test_the_trees_match_after_apply(process, shim, seed):
    chance, store = random.Random(seed), ChangeStore(process.daemon.dirs.state)
    tree, direct = process.host / "tree", process.host / "direct"
    (tree / "x/y").mkdir(parents=True)
    (tree / "y/z").mkdir(parents=True)
    subprocess.run(["bash", "-c", script(chance, 25)], cwd=tree, check=True)
    shutil.copytree(tree, direct, symlinks=True)
    process.configure(f'workdir = "{tree}"', overlay=[tree])
    before, held = snapshot(tree), []
    for _ in range(3):
        command = script(chance, 15)
        subprocess.run(["bash", "-c", command], cwd=direct, check=True)
        done = report(shim.call("run_shell", {"command": command}))
        assert done["outcome"] == "ok", done
        held += [done["call_id"]] if "changes" in done else []
    assert snapshot(tree) == before
    for call_id in held if seed % 2 else held[-1:]:  # one at a time, or all at once
        apply.apply(store, call_id, False)
    assert snapshot(tree) == snapshot(direct)
    remove(tree, direct)
