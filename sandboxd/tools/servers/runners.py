"""Reads an `npx` or `uvx` command as two: one that downloads, and one that runs the download."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.errors import RequestError

PACKAGES = "/packages"  # where a sandbox sees the download
LEFTOVERS = "tmp"  # beneath it: the installer's own files, which are removed afterwards
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_MAX_MANIFEST_BYTES = 1 << 20

_NPX_IGNORED = {"-y", "--yes", "-q", "--quiet", "-s", "--silent", "--prefer-offline"}
_NPX_IGNORED |= {"--prefer-online", "--loglevel"}
_NPX_VALUED = {"-p", "--package", "--registry", "--loglevel", "--before"}
_NPX_REFUSED = {"-c", "--call", "--no", "--no-install", "--offline", "-w", "--workspace"}
_UVX_IGNORED = {"-q", "--quiet", "--isolated", "--no-env-file", "--no-progress"}
_UVX_VALUED = {
    *("--from", "-w", "--with", "-p", "--python", "--index", "--default-index", "-i"),
    *("--index-url", "--extra-index-url", "-f", "--find-links", "--index-strategy"),
    *("--resolution", "--prerelease", "--exclude-newer", "--torch-backend", "-C"),
    *("--config-setting", "--refresh-package", "--reinstall-package", "--upgrade-package", "-P"),
    *("--no-binary-package", "--no-build-package", "--allow-insecure-host", "--link-mode"),
}
# Each names one of the user's files, which the download cannot see.
_UVX_REFUSED = {
    *("--with-editable", "--with-requirements", "-c", "--constraints", "-b", "--overrides"),
    *("--build-constraints", "--env-file", "--directory", "--project", "--config-file"),
    *("--cache-dir", "--offline"),
}


@dataclass(frozen=True)
class Runner(ABC):
    installer: str
    options: tuple[str, ...]
    packages: tuple[str, ...]
    command: str  # "" if the package is to say
    arguments: tuple[str, ...]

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
        environment = {"npm_config_cache": f"{PACKAGES}/{LEFTOVERS}/cache"}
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
    options, (first, *arguments) = _split("npx", words, _NPX_VALUED, _NPX_REFUSED)
    packages = [value for name, value in options if name in ("-p", "--package")]
    kept = _spelt(options, {"-p", "--package", *_NPX_IGNORED})
    command = first if packages else ""
    return Npx(installer, kept, tuple(packages or [first]), command, tuple(arguments))


def _uvx(installer: str, words: list[str]) -> Runner:
    options, (first, *arguments) = _split("uvx", words, _UVX_VALUED, _UVX_REFUSED)
    package = dict(options).get("--from")
    command = first if package else re.split(r"[^\w.-]", first)[0]
    kept = _spelt(options, {"--from", *_UVX_IGNORED})
    return Uvx(installer, kept, (package or first,), command, tuple(arguments))


def _split(
    runner: str, words: list[str], valued: Collection[str], refused: Collection[str]
) -> tuple[list[tuple[str, str]], list[str]]:
    """The runner's own options with their values, and the words after them."""
    options = []
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, equals, value = word.partition("=")
        if name in refused:
            raise RequestError(
                f"`{runner} {name}` cannot work here, since the download sees none of your files; "
                "install the server yourself, and put its program in `command`"
            )
        options.append((name, words.pop(0) if name in valued and words and not equals else value))
    if not words:
        raise RequestError(f"`{runner}` needs the name of a package")
    return options, words


def _spelt(options: list[tuple[str, str]], left_out: Collection[str]) -> tuple[str, ...]:
    return tuple(
        f"{name}={value}" if value else name for name, value in options if name not in left_out
    )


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
