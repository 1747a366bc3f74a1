# ruff: noqa: E501
"""The supervisor's syscalls have the same results as the kernel's."""

import shlex
import tempfile
from pathlib import Path

import pytest

from tests.supervisor.conftest import Project

pytestmark = pytest.mark.also_root

RANDOM_OPERATIONS = """
import errno, os, random, stat
chance = random.Random(SEED)
top = os.open(".", os.O_RDONLY)
def path():
    names = chance.choices(["a", "b", "c", "é", "."], [4, 4, 2, 1, 1], k=chance.choice([1, 1, 2, 2, 3]))
    names[1:1] = chance.choice([[], [], [], [], ["..", "a"]]) if names[0] != "." else []
    return chance.choice(["", "", "./", os.getcwd() + "/"]) + "/".join(names) + chance.choice([""] * 9 + ["/"])
def write(name, flags, mode):
    fd = os.open(name, flags, mode, dir_fd=chance.choice([None, top]))
    try:
        return os.write(fd, b"x"), os.get_blocking(fd), oct(os.fstat(fd).st_mode)
    finally:
        os.close(fd)
def flags():
    extra = chance.sample([os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW], chance.randrange(3))
    return sum(extra) | chance.choice([os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_CREAT])
for _ in range(1500):
    act, *arguments = chance.choice([
        (write, path(), flags(), chance.choice([0o666, 0o755])), (os.mkdir, path()), (os.mkdir, path()),
        (os.unlink, path()), (os.rmdir, path()), (os.rename, path(), path()), (os.link, path(), path()),
        (os.symlink, chance.choice(["a", "b/c", "./b", "absent"]), path()), (os.truncate, path(), 3),
        (os.chmod, path(), chance.choice([0o755, 0o700])), (os.umask, chance.choice([0o22, 0o77, 0])),
    ])
    try:
        result = act(*arguments)
    except OSError as error:
        result = "failed"
    print(act.__name__, arguments, result)
"""


def python(code):
    return f"/usr/bin/python3 -c {shlex.quote(code)}"


def compare(project, script):
    expected, tree = project.outside(script), project.tree()
    project.empty()
    result = project.inside(f"set -e; {script}").check()
    assert result.stdout.splitlines() == expected.splitlines()
    assert project.tree() == tree
    assert result.report.denials == ()


@pytest.mark.parametrize("seed", range(4))
def test_random_operations(project, seed):
    compare(project, "mkdir -p x/y/z; cd x/y/z; " + python(f"SEED = {seed}\n{RANDOM_OPERATIONS}"))


PYTHON_ONLY = """
import ctypes, os, socket, sqlite3, threading
fd = os.open(".", os.O_TMPFILE | os.O_WRONLY); os.write(fd, b"unnamed"); os.fchmod(fd, 0o640)
assert ctypes.CDLL(None).linkat(-100, b"/proc/self/fd/%d" % fd, -100, b"named", 0x400) == 0
assert ctypes.CDLL(None).renameat2(-100, b"named", -100, b"a", 2) == 0
socket.socket(socket.AF_UNIX).bind("socket"); os.unlink("socket")
os.setxattr("log", "user.note", b"value"); print(os.getxattr("log", "user.note"))
with sqlite3.connect("db") as db: db.execute("pragma journal_mode=wal"); db.execute("create table t(a)")
db.close()
threads = [threading.Thread(target=os.mkdir, args=[f"t{n}"]) for n in range(20)]
[t.start() for t in threads]; [t.join() for t in threads]
"""
EVERYDAY = """
    (echo one >/dev/stdout; echo two >>/dev/fd/1; echo three >>/proc/self/cwd/log) >>log
    echo piped >/dev/stdout | cat; echo kept > >(cat >copy); wait $!
    mkfifo pipe; (sleep 0.1; cat pipe >from-pipe) & echo through >pipe; wait; rm pipe
    mkdir -p a/b; printf '#!/bin/sh\\necho ran' >a/b/run; chmod +x a/b/run; a/b/run
    tar cf /tmp/$$.tar a; mkdir c; tar xpf /tmp/$$.tar -C c; mv /tmp/$$.tar t; rm t
    cp -a a d; install -m 750 log e; sed -i s/one/1/ e; ln -s "$PWD" /tmp/$$; echo x >/tmp/$$/f
    rm /tmp/$$; test -w log && echo writable; (umask 077; touch private); mv d a/b/; rm -r c
    touch $'bad\\xff\\nname'; flock lock true; echo y >"$(mktemp -p . -u | cut -c1-5)"
""" + python(PYTHON_ONLY)


def test_everyday_programs(project):
    compare(project, EVERYDAY)


def test_a_project_beneath_tmp_where_tmp_is_supervised_too(daemon):
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        compare(Project(daemon, Path(path)), EVERYDAY)


def test_signals_do_not_make_a_syscall_run_twice(project):
    code = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
for n in range(1500): os.mkdir("d"); os.close(os.open("d/f", os.O_CREAT | os.O_EXCL)); os.unlink("d/f"); os.rmdir("d")
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    compare(project, python(code))
