"""Compiles the launcher when a wheel is built. The compiler comes from the `ziglang` package."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LAUNCHER = "sandboxd/launcher"
_FLAGS = ("-std=gnu11", "-O2", "-s", "-Wall", "-Wextra", "-fstack-protector-strong")
_ONLY_IN_THE_PROGRAM = ("main.c", "container.c", "tool.c")


def compile_launcher(sources: Path, out: Path, machine: str) -> list[Path]:
    """The static program, and the library that a Python template loads."""
    program, library = out / "sandboxd-launcher", out / "launcher.so"
    every = sorted(sources.glob("*.c"))
    shared = [path for path in every if path.name not in _ONLY_IN_THE_PROGRAM]
    for made, target, arguments in (
        (program, "musl", ["-static", *every]),
        (library, "gnu.2.17", ["-shared", "-fPIC", "-Wl,-Bsymbolic", *shared]),
    ):
        made.unlink(missing_ok=True)  # it may be running
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-{target}"]
        subprocess.run([*compiler, *_FLAGS, "-o", made, *arguments], check=True)
        made.chmod(0o755)
    return [program, library]


class LauncherHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package, machine = Path(self.root, LAUNCHER), platform.machine()
        if version == "editable":
            compile_launcher(package / "src", package, machine)
            return
        self._out = tempfile.TemporaryDirectory()  # removed when the build ends
        for path in compile_launcher(package / "src", Path(self._out.name), machine):
            build_data["force_include"][str(path)] = f"{LAUNCHER}/{path.name}"
        build_data.update(pure_python=False, tag=f"py3-none-linux_{machine}")
