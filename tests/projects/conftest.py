"""A user with a home directory of their own, who runs the same script outside and inside."""

import subprocess
import textwrap

import pytest

from tests.support import need


class User:
    def __init__(self, daemon):
        self.daemon, self.home = daemon, daemon.home
        self.project = self.home / "src/shop"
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


@pytest.fixture
def user(own_daemon):
    return User(own_daemon.start())


@pytest.fixture
def committer(user):
    """With a name, and one commit in the project."""
    need("git")
    user.write({".gitconfig": "[user]\nname = Test User\nemail = test@example.org\n"})
    user.write({"README": "shop\n", "web/page": "page\n"}, user.project)
    user.outside("git init -qb main; git add .; git commit -qm first")
    return user
