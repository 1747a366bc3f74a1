"""Runs an earlier release, and compares what it says with what we say."""

import subprocess
import sysconfig
import tarfile
import venv


class Release:
    """Its own virtual environment, which borrows the libraries of ours."""

    def __init__(self, archive, directory):
        self.root, environment = directory / "source", directory / "venv"
        with tarfile.open(archive) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(self.root)
        venv.create(environment, symlinks=True)
        (packages,) = environment.glob("lib/*/site-packages")
        (packages / "release.pth").write_text(f"{self.root}\n{sysconfig.get_path('purelib')}\n")
        self.python, self.program = environment / "bin/python", environment / "bin/sandboxd"
        self.program.write_text(f"#!{self.python}\nfrom sandboxd.cli import main\nmain()\n")
        self.program.chmod(0o755)
        where = [self.python, "-I", "-c", "import sandboxd; print(sandboxd.__file__)"]
        assert subprocess.check_output(where, text=True).startswith(str(self.root))

    def cli(self, daemon, *arguments):
        """The output of its `sandboxd ARGUMENTS`, in the directories of `daemon`."""
        return output([self.program, *arguments], daemon)


def output(argv, daemon):
    done = subprocess.run(
        argv, env=daemon.env, cwd=daemon.project, input="", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lost(old, new, path=""):
    """Where the JSON value `new` lacks or changes something of `old`. It may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}.{key} is gone" for key in old.keys() - new.keys()]
        shared = old.keys() & new.keys()
        return missing + [
            one for key in shared for one in lost(old[key], new[key], f"{path}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [one for number, pair in pairs for one in lost(*pair, f"{path}[{number}]")]
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
