"""Reads an `npx` or `uvx` command as two: one that downloads, and one that runs the download."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.base.errors import RequestError

PACKAGES = "/packages"  # where a sandbox sees the download
LEFTOVERS = "tmp"  # beneath it: the installer's own files, which are removed afterwards
CONFIG = f"{LEFTOVERS}/config"  # the installer's settings
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_MAX_MANIFEST_BYTES = 1 << 20

INSTALL_IT = "install the server yourself, and put its program in `command`"

# The options that are understood; one that takes a value ends in "=". Any other is refused: it may
# name a file that the download cannot see, and its value could be mistaken for the package.
_NPX_DROPPED = """
    -y --yes -q --quiet -s --silent -d --verbose --loglevel= --prefer-offline --prefer-online
    --cache= --no --no-install --no-yes --offline -p= --package=
"""
_NPX_KEPT = """
    --registry= --@scope:registry= --tag= --before= --min-release-age= --omit= --include= -f --force
    --ignore-scripts --legacy-peer-deps --strict-peer-deps --engine-strict --foreground-scripts
    --audit --no-audit --fund --no-fund --update-notifier --no-update-notifier --progress
    --no-progress --no-color --strict-ssl --no-strict-ssl --fetch-retries= --fetch-timeout=
"""
_UVX_DROPPED = """
    -q -qq --quiet --isolated --no-env-file --no-progress --offline --from=
"""
_UVX_KEPT = """
    -w= --with= -p= --python= --index= --default-index= -i= --index-url= --extra-index-url= -f=
    --find-links= --no-index --index-strategy= --keyring-provider= --allow-insecure-host=
    --resolution= --prerelease= --prerelease-package= --fork-strategy= --exclude-newer=
    --exclude-newer-package= --torch-backend= --python-platform= -C= --config-setting=
    --config-settings-package= --refresh --refresh-package= --reinstall --reinstall-package= -U
    --upgrade -P= --upgrade-package= --no-binary --no-binary-package= --no-build --no-build-package=
    --no-build-isolation --no-build-isolation-package= --no-sources --link-mode= --compile-bytecode
    --lfs -n --no-cache --no-config --managed-python --no-managed-python --python-preference=
    --no-python-downloads --native-tls --system-certs --preview -v -vv --verbose --color=
"""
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

    @abstractmethod
    def install(self) -> tuple[list[str], dict[str, str]]:
        """The command line and its environment."""

    @abstractmethod
    def inspect(self, root: Path) -> tuple[str, str]:
        """The program's path beneath `root`, and its version. Raises LookupError with a reason."""


class Npx(Runner):
    def install(self) -> tuple[list[str], dict[str, str]]:
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=http"]
        argv = [self.installer, "install", "--prefix", PACKAGES, *quiet, *self.options]
        environment = {
            "npm_config_cache": f"{PACKAGES}/{LEFTOVERS}/cache",
            "npm_config_userconfig": f"{PACKAGES}/{CONFIG}",
        }
        if os.path.exists(_AUTHORITIES):
            environment["NODE_EXTRA_CA_CERTS"] = _AUTHORITIES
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


class Uvx(Runner):
    def install(self) -> tuple[list[str], dict[str, str]]:
        environment = {
            "UV_CONFIG_FILE": f"{PACKAGES}/{CONFIG}",
            "UV_TOOL_DIR": f"{PACKAGES}/tools",
            "UV_TOOL_BIN_DIR": f"{PACKAGES}/{LEFTOVERS}/bin",
            "UV_PYTHON_INSTALL_DIR": f"{PACKAGES}/python",
            "UV_CACHE_DIR": f"{PACKAGES}/{LEFTOVERS}/cache",
            "UV_COMPILE_BYTECODE": "1",  # a call cannot write it, and would compile on every start
        }
        if os.path.exists(_AUTHORITIES):
            environment["SSL_CERT_FILE"] = _AUTHORITIES
        return [self.installer, "tool", "install", *self.options, "--", *self.packages], environment

    def inspect(self, root: Path) -> tuple[str, str]:
        for tool in root.glob("tools/[!.]*"):
            if "/" not in self.command and os.path.lexists(program := tool / "bin" / self.command):
                pattern = f"lib/*/site-packages/{tool.name.replace('-', '?')}-*.dist-info"
                version = next((one.stem.rpartition("-")[2] for one in tool.glob(pattern)), "")
                return str(program.relative_to(root)), version
        raise LookupError(
            f"has no program {self.command!r}; name one with `uvx --from PACKAGE PROGRAM`"
        )


def recognise(argv: Sequence[str]) -> Runner | None:
    """Raises RequestError for an option that cannot work in a sandbox."""
    directory, program = os.path.split(argv[0])
    match program, *argv[1:]:
        case ("npx", *words):
            return _npx(os.path.join(directory, "npm"), words)
        case ("uvx", *words) | ("uv", "tool", "run", *words):
            return _uvx(os.path.join(directory, "uv"), words)
    return None


def _npx(installer: str, words: list[str]) -> Runner:
    kept, dropped, (first, *arguments) = _split("npx", words, _NPX_KEPT, _NPX_DROPPED)
    packages = _values(dropped, "-p", "--package")
    command = first if packages else ""
    return Npx(installer, kept, tuple(packages or [first]), command, tuple(arguments), dropped)


def _uvx(installer: str, words: list[str]) -> Runner:
    kept, dropped, (first, *arguments) = _split("uvx", words, _UVX_KEPT, _UVX_DROPPED)
    packages = _values(dropped, "--from")[-1:]
    command = first if packages else re.split(r"[^\w.-]", first)[0]
    return Uvx(installer, kept, tuple(packages or [first]), command, tuple(arguments), dropped)


def _split(
    runner: str, words: list[str], keep: str, drop: str
) -> tuple[tuple[str, ...], tuple[str, ...], list[str]]:
    """The options for the installer, the other options, and the words after them."""
    kept: list[str] = []
    dropped: list[str] = []
    known = (keep + drop).split()
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, equals, value = word.partition("=")
        key = re.sub(r"^--@[\w.-]+:", "--@scope:", name)
        if f"{key}=" in known:
            key, value = f"{key}=", value if equals or not words else words.pop(0)
            if not value or (not equals and value.startswith("-")):
                raise RequestError(f"`{runner} {name}` needs a value")
            word = f"{name}={value}"
        elif key not in known or (equals and value not in ("true", "false")):
            raise RequestError(f"`{runner} {name}` is not supported; leave it out, or {INSTALL_IT}")
        (kept if key in keep.split() else dropped).append(word)
    if not words:
        raise RequestError(f"`{runner}` needs the name of a package")
    return tuple(kept), tuple(dropped), words


def _values(options: Sequence[str], *names: str) -> list[str]:
    return [value for name, _, value in (o.partition("=") for o in options) if name in names]


def _manifest(root: Path, name: str) -> dict[str, Any]:
    """An install script could have left anything here, such as a link or a pipe."""
    try:
        path = (root / name).resolve()
        if path.is_relative_to(root.resolve()) and path.is_file():
            with path.open("rb") as file:
                manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
            if isinstance(manifest, dict) and isinstance(manifest.get("dependencies", {}), dict):
                return manifest
    except (OSError, ValueError, RuntimeError):
        pass
    raise LookupError("has no readable package.json")
