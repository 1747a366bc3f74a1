"""Runs a command such as `npx` or `uvx` as two: one downloads, and one runs the download."""

import json
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.base.pathnames import ancestors

PACKAGES = "/packages"  # where a sandbox sees the download
LEFTOVERS = "tmp"  # beneath it: the installer's own files, which are removed afterwards
CONFIG = f"{LEFTOVERS}/config"  # the installer's settings
_MAX_MANIFEST_BYTES = 1 << 20

INSTALL_IT = "install the server yourself, and put its program in `command`"

# Those of `uv run` that choose among a project's dependencies. One with a value ends in "=".
UV_PROJECT_OPTIONS = """
    --extra= --all-extras --no-extra= --group= --no-group= --all-groups --no-default-groups --dev
    --no-dev --package= --all-packages --no-editable
"""
_PYTHON = re.compile(r"python[\d.]*")
_UV_VENV = """
uv=$1 python=$2 project=$3 count=$4; shift 4
if [ -n "$project" ]; then
    options=; while [ "$count" -gt 0 ]; do options="$options $1"; count=$((count - 1)); shift; done
    set -f; "$uv" sync --project "$project" ${python:+--python "$python"} $options
else
    "$uv" venv --no-project --allow-existing ${python:+--python "$python"} "$VIRTUAL_ENV"
fi
[ $# = 0 ] || "$uv" pip install "$@"
"""
_PIP_VENV = '"$1" -m venv "$VIRTUAL_ENV"; shift; "$VIRTUAL_ENV/bin/python" -m pip install "$@"'
_OFFLINE = {"--offline", "--no", "--no-install", "--no-yes", "--yes=false", "-y=false"}


@dataclass(frozen=True)
class Runner(ABC):
    installer: str
    options: tuple[str, ...]
    packages: tuple[str, ...]
    command: str  # "" if the package is to say
    arguments: tuple[str, ...]
    dropped: tuple[str, ...]  # the options that the installer doesn't get

    @property
    def is_offline(self) -> bool:
        """Whether it may run only what is installed already."""
        return not _OFFLINE.isdisjoint(self.dropped)

    @property
    def local_paths(self) -> list[str]:
        """The files and directories that the command names for its installer."""
        words = [*self.packages, *(option.partition("=")[2] for option in self.options)]
        paths = (re.sub(r"^([\w.-]+ ?@ ?)?file:(//)?|\[.*\]$", "", word) for word in words)
        return [path for path in paths if path.startswith("/") and os.path.exists(path)]

    @property
    def inputs(self) -> list[str]:
        """Files whose change calls for a new download."""
        return []

    def launcher(self, root: Path, program: str) -> tuple[str, ...]:
        """What comes before the downloaded program on its command line."""
        return ()

    @abstractmethod
    def install(self) -> tuple[list[str], dict[str, str]]:
        """The command line and its environment."""

    @abstractmethod
    def inspect(self, root: Path) -> tuple[str, str]:
        """The program's path beneath `root`, and its version. Raises LookupError with a reason."""


class Npx(Runner):
    def install(self) -> tuple[list[str], dict[str, str]]:
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=http"]
        quiet += ["--install-links"] if self.local_paths else []
        argv = [self.installer, "install", "--prefix", PACKAGES, *quiet, *self.options]
        environment = {
            "npm_config_cache": f"{PACKAGES}/{LEFTOVERS}/cache",
            "npm_config_userconfig": f"{PACKAGES}/{CONFIG}",
            # By default npm tries a refused host again for over a minute.
            "npm_config_fetch_retry_mintimeout": "500",
            "npm_config_fetch_retry_maxtimeout": "2000",
        }
        return [*argv, "--", *self.packages], environment

    def inspect(self, root: Path) -> tuple[str, str]:
        names = list(_manifest(root, "package.json").get("dependencies") or [""])
        name = next((one for one in names if self.packages[0].startswith(one)), names[0])
        manifest = _manifest(root, f"node_modules/{name}/package.json")
        command, short = self.command, name.rpartition("/")[2]
        if not command:
            programs = manifest.get("bin")
            programs = programs if isinstance(programs, dict) else {}
            alone = len(set(map(str, programs.values()))) == 1
            command = next(iter(programs)) if alone else short
        program = f"node_modules/.bin/{command}"
        if "/" in command or not os.path.lexists(root / program):
            raise LookupError(f"has no program {command!r}; name one with `npx -p PACKAGE PROGRAM`")
        return program, str(manifest.get("version", ""))


class Bunx(Npx):
    """npm downloads it. As with bunx, it runs under Node unless it or `--bun` says otherwise."""

    def launcher(self, root: Path, program: str) -> tuple[str, ...]:
        first_line = _read(root, program, 128).partition(b"\n")[0]
        wants_bun = {"--bun", "-b"} & set(self.dropped) or re.match(rb"#!.*\bbun\b", first_line)
        return ("bun",) if wants_bun else ()


class Uvx(Runner):
    @property
    def _environment(self) -> dict[str, str]:
        return {
            "UV_CONFIG_FILE": f"{PACKAGES}/{CONFIG}",
            "UV_TOOL_DIR": f"{PACKAGES}/tools",
            "UV_TOOL_BIN_DIR": f"{PACKAGES}/{LEFTOVERS}/bin",
            "UV_PYTHON_INSTALL_DIR": f"{PACKAGES}/python",
            "UV_CACHE_DIR": f"{PACKAGES}/{LEFTOVERS}/cache",
            "UV_COMPILE_BYTECODE": "1",  # a call cannot write it, and would compile on every start
        }

    @property
    def _options(self) -> list[str]:
        """The gateway supplies what a keyring would."""
        return [one for one in self.options if not one.startswith("--keyring-provider")]

    def install(self) -> tuple[list[str], dict[str, str]]:
        argv = [self.installer, "tool", "install", *self._options, "--", *self.packages]
        return argv, self._environment

    def inspect(self, root: Path) -> tuple[str, str]:
        for tool in root.glob("tools/[!.]*"):
            command = self.command or tool.name
            if "/" not in command and os.path.lexists(program := tool / "bin" / command):
                pattern = f"lib/*/site-packages/{tool.name.replace('-', '?')}-*.dist-info"
                version = next((one.stem.rpartition("-")[2] for one in tool.glob(pattern)), "")
                return str(program.relative_to(root)), version
        raise LookupError(
            f"has no program {self.command!r}; name one with `uvx --from PACKAGE PROGRAM`"
        )


class UvEnvironment(Uvx):
    """For what `uv tool install` cannot do: `uv run`, and `uvx` with `python` as its command."""

    @property
    def directory(self) -> str | None:
        """Where the command runs, if it says."""
        return next(iter(values_of(self.dropped, "--directory")[-1:]), None)

    @property
    def project(self) -> str | None:
        start = next(iter(values_of(self.dropped, "--project")[-1:]), self.directory)
        if not start or "--no-project" in self.dropped or self._script:
            return None
        start = os.path.normpath(os.path.join(self.directory or "/", start))
        directories = (start, *ancestors(start[:4096]))  # PATH_MAX: a longer one cannot be opened
        return next((d for d in directories if os.path.isfile(f"{d}/pyproject.toml")), None)

    @property
    def _script(self) -> str | None:
        """A script that lists its own dependencies (PEP 723)."""
        path = Path(self.directory or "/", *self.arguments[:1])
        is_script = path.suffix == ".py" and b"# /// script" in _read(path.parent, path.name, 65536)
        return str(path) if is_script else None

    @property
    def inputs(self) -> list[str]:
        names = ("pyproject.toml", "uv.lock", ".python-version") if self.project else ()
        return [*(f"{self.project}/{name}" for name in names), *filter(None, [self._script])]

    @property
    def local_paths(self) -> list[str]:
        return [*super().local_paths, *filter(None, [self.project, self._script])]

    def install(self) -> tuple[list[str], dict[str, str]]:
        flags = {"-w": "", "--with": "", "--with-requirements": "-r", "--with-editable": "-e"}
        wanted = [one for one in self.packages if not _PYTHON.fullmatch(one)]
        wanted += ["-r", self._script] if self._script else []
        shared, of_project = [], [one for one in self.dropped if one in ("--frozen", "--locked")]
        for option in self._options:
            name, _, value = option.partition("=")
            if name in flags:
                wanted += filter(None, [flags[name], value])
            elif name in re.findall(r"[\w-]+", UV_PROJECT_OPTIONS):
                of_project.append(option)
            elif name not in ("-p", "--python"):
                shared.append(option)
        python = values_of(self.options, "-p", "--python") or [
            self.command.removeprefix("python") if _PYTHON.fullmatch(self.command) else ""
        ]
        syncing = [*of_project, *shared] if self.project else []
        argv = ["sh", "-ec", _UV_VENV, "sh", self.installer, python[-1], self.project or ""]
        argv += [str(len(syncing)), *syncing, *(shared if wanted else ()), *wanted]
        place = dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"), f"{PACKAGES}/env")
        return argv, self._environment | place

    def inspect(self, root: Path) -> tuple[str, str]:
        return _in_environment(root, self.command, self.packages[0])


class Pipx(Runner):
    def install(self) -> tuple[list[str], dict[str, str]]:
        extra = shlex.split(" ".join(values_of(self.options, "--pip-args")))
        extra += [f"--index-url={url}" for url in values_of(self.options, "-i", "--index-url")]
        python = (values_of(self.options, "--python") or [self.installer])[-1]
        python = f"python{python}" if python[0].isdigit() else python
        environment = {
            "VIRTUAL_ENV": f"{PACKAGES}/env",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_RETRIES": "2",
        }
        return ["sh", "-ec", _PIP_VENV, "sh", python, *extra, "--", *self.packages], environment

    def inspect(self, root: Path) -> tuple[str, str]:
        return _in_environment(root, self.command, self.packages[0])


def _in_environment(root: Path, command: str, package: str) -> tuple[str, str]:
    if "/" in command or not os.path.lexists(root / "env/bin" / command):
        raise LookupError(f"has no program {command!r}")
    name = re.sub(r"[-_.]+", "?", re.split(r"[^\w.-]", package)[0])
    found = root.glob(f"env/lib/*/site-packages/{name}-*.dist-info")
    return f"env/bin/{command}", next((one.stem.rpartition("-")[2] for one in found), "local")


def values_of(options: Sequence[str], *names: str) -> list[str]:
    return [value for name, _, value in (o.partition("=") for o in options) if name in names]


def _read(root: Path, name: str, limit: int) -> bytes:
    """An install script could have left anything here, such as a link or a pipe."""
    with suppress(OSError, ValueError, RuntimeError):
        path = (root / name).resolve()
        if path.is_relative_to(root.resolve()) and path.is_file():
            with path.open("rb") as file:
                return file.read(limit)
    return b""


def _manifest(root: Path, name: str) -> dict[str, Any]:
    with suppress(ValueError, RuntimeError):
        manifest = json.loads(_read(root, name, _MAX_MANIFEST_BYTES))
        if isinstance(manifest, dict) and isinstance(manifest.get("dependencies", {}), dict):
            return manifest
    raise LookupError("has no readable package.json")
