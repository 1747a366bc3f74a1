import re
import shutil
import subprocess

import pytest

from tests.cli.in_process import cli
from tests.sandbox.conftest import box, host, process  # noqa: F401
from tests.support import need

GIT_ENV = {
    **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_DATE": "2020-01-01T00:00:00Z" for who in ("AUTHOR", "COMMITTER")},
    "GIT_CONFIG_COUNT": "2",
    "GIT_CONFIG_KEY_0": "init.defaultBranch",
    "GIT_CONFIG_VALUE_0": "main",
    "GIT_CONFIG_KEY_1": "protocol.file.allow",
    "GIT_CONFIG_VALUE_1": "always",
}


class Project:
    """A directory to work in, inside the built-in `project` profile or outside any sandbox."""

    def __init__(self, daemon, path):
        self.daemon, self.path = daemon, path

    def inside(self, script, profile="project"):
        with self.daemon.client(project=self.path) as client:
            return client.run(["bash", "-c", script], profile=profile, env=GIT_ENV, timeout=60)

    def outside(self, script):
        env = self.daemon.env | GIT_ENV
        options = {"cwd": self.path, "env": env, "capture_output": True, "umask": 0o22}
        done = subprocess.run(["bash", "-ec", script], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def refused(self, result):
        files = (one.target for one in result.report.denials if one.kind == "file")
        return sorted(target.removeprefix(f"{self.path}/") for target in files)

    def accept(self, result):
        """Runs the command that the result names."""
        command = re.search(r"`sandboxd (changes apply [^`]*)`", " ".join(result.report.notes()))
        applied = cli(self.daemon, *command[1].split())
        assert applied.returncode == 0, applied.stderr

    def tree(self, skip=()):
        return {
            str(path.relative_to(self.path)): (
                path.lstat().st_mode,
                str(path.readlink()) if path.is_symlink() else path.is_file() and path.read_bytes(),
            )
            for path in self.path.rglob("*")
            if not re.search("|".join(["$^", *skip]), str(path))
        }

    def empty(self):
        shutil.rmtree(self.path)
        self.path.mkdir()


also_without_namespaces = pytest.mark.parametrize(
    "project", ["process", pytest.param("landlock", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def project(request, daemon, host):  # noqa: F811
    need("git")
    if getattr(request, "param", None) == "landlock":
        daemon.configure('profiles.project.backend = "landlock"')
    (host / "project").mkdir()
    return Project(daemon, host / "project")
