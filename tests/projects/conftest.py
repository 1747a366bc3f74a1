"""A user with a home directory of their own, who runs the same script outside and inside."""

import itertools
import subprocess
import textwrap

import pytest

from sandboxd.changes.store import remove
from tests.support import need
from tests.support.daemon import Daemon

_NUMBERS = itertools.count()


class User:
    def __init__(self, daemon, project="shop"):
        self.daemon, self.home = daemon, daemon.home
        self.project = self.home / "src" / project
        self.project.mkdir(parents=True)
        self.env = {"PATH": "/usr/local/bin:/usr/bin:/bin"}

    def write(self, files, root=None):
        """Names are relative to the home directory. A text that starts with `#!` is a program."""
        for name, text in files.items():
            (path := (root or self.home) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    def put_on_path(self, *directories):
        self.env["PATH"] = ":".join([*(str(self.home / d) for d in directories), self.env["PATH"]])

    def outside(self, script, cwd=None):
        """What it printed. It must succeed."""
        done = subprocess.run(
            ["sh", "-ec", textwrap.dedent(script)],
            cwd=cwd or self.project,
            env=self.daemon.env | self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            umask=0o022,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def attempt(self, script, *options, cwd=None, profile="project"):
        command = ("run", "--profile", profile, *options, "--", "sh", "-ec")
        return self.daemon.cli(
            *command, textwrap.dedent(script), cwd=cwd or self.project, env=self.env
        )

    def inside(self, script, *options, **keywords):
        done = self.attempt(script, *options, **keywords)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def same(self, script, **keywords):
        """What it printed on both sides."""
        expected = self.outside(script, cwd=keywords.get("cwd"))
        assert self.inside(script, **keywords) == expected
        return expected


@pytest.fixture(scope="session")
def _users_daemon():
    with Daemon() as shared:
        yield shared


@pytest.fixture
def user(request, monkeypatch):
    """Quick tests share a daemon, unless they also ask for `own_daemon`."""
    if "own_daemon" in request.fixturenames or request.node.get_closest_marker("slow"):
        yield User(request.getfixturevalue("own_daemon").start())
        return
    daemon = request.getfixturevalue("_users_daemon")
    daemon.configure("")
    if not daemon.pid:
        daemon.start()
    monkeypatch.setenv("SANDBOXD_HOME", daemon.env["SANDBOXD_HOME"])
    # A project with a new path gets a new private home and cache.
    yield User(daemon, f"shop{next(_NUMBERS)}")
    daemon.close_clients()
    daemon.forget_write_grants()
    for path in daemon.home.iterdir():
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            remove(path)
    daemon.check_log()


@pytest.fixture
def committer(user):
    """With a name, and one commit in the project."""
    need("git")
    user.write({".gitconfig": "[user]\nname = Test User\nemail = test@example.org\n"})
    user.write({"README": "shop\n", "web/page": "page\n"}, user.project)
    user.outside("git init -qb main; git add .; git commit -qm first")
    return user
