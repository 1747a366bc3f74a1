"""CI leaves out a long job only if its files are as they were when it passed."""

import runpy
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, need

COVERED = runpy.run_path(str(ROOT / ".ci/jobs.py"))["jobs"]()
SLOW_TEST = ".".join(["pytest.mark", "slow"])  # in one piece, it would make this file a job


def jobs(checkout, *arguments, input=""):
    command = [sys.executable, checkout / ".ci/jobs.py", *arguments]
    return subprocess.check_output(command, input=input, text=True)


def due(checkout, *options):
    return {line.split()[0] for line in jobs(checkout, "due", *options).splitlines()}


@pytest.fixture
def checkout(tmp_path):
    """A tree with one small file for each path that a job covers. Every job has passed."""
    for path in {path for paths in COVERED.values() for path in paths}:
        file = tmp_path / path / "any.py" if (ROOT / path).is_dir() else tmp_path / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(SLOW_TEST if path in COVERED and path.startswith("tests/") else "")
    shutil.copy(ROOT / ".ci/jobs.py", tmp_path / ".ci")
    subprocess.run([need("git"), "init", "--quiet", tmp_path], check=True)
    jobs(tmp_path, "record", input=jobs(tmp_path, "due", "--all"))
    return tmp_path


def test_the_jobs_name_files_that_exist():
    assert [p for paths in COVERED.values() for p in paths if not (ROOT / p).exists()] == []


def test_a_job_is_due_once_a_file_that_it_covers_changes(checkout):
    (checkout / "sandboxd/parsing").mkdir(exist_ok=True)
    (checkout / "sandboxd/parsing/new.py").touch()
    assert due(checkout) == set()
    (checkout / "sandboxd/gate/new.py").touch()
    assert due(checkout) == {"tests/gate", "tests/remote"}
    (checkout / "tests/vm/any.py").write_text("edited")
    (checkout / "benchmarks/any.py").unlink()
    assert due(checkout) == {"tests/gate", "tests/remote", "guest", "benchmarks"}


def test_every_job_is_due_on_request_or_in_doubt(checkout):
    assert due(checkout, "--all") == set(COVERED)
    (checkout / ".ci/passed").rename(checkout / "aside")
    assert due(checkout) == set(COVERED)
    (checkout / "aside").rename(checkout / ".ci/passed")
    shutil.rmtree(checkout / ".git")
    jobs(checkout, "record", input=jobs(checkout, "due"))
    assert due(checkout) == set(COVERED)
