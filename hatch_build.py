"""Compiles the C sources when a wheel is built. The compiler comes from the `ziglang` package."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FLAGS = ("-std=gnu11", "-O2", "-s", "-Wall", "-Wextra", "-fstack-protector-strong")
_PRELOAD = "sandboxd/sandbox/native/preload/inside"


def compile_all(root: Path, out: Path, machine: str) -> list[str]:
    """Returns the paths that it made beneath `out`, which are their places in the package."""
    launcher = sorted(root.glob("sandboxd/launcher/src/**/*.c"))
    libc = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
    program = ("-target", f"{machine}-linux-musl", "-static", "-fPIE", "-pie")
    library = ("-target", f"{machine}-linux-{libc}", "-shared", "-fPIC")
    made = {
        "sandboxd/launcher/sandboxd-launcher": [*program, *launcher],
        f"{_PRELOAD}/libdump.so": [*library, root / _PRELOAD / "dump.c"],
        f"{_PRELOAD}/restore": [*program, root / _PRELOAD / "restore.c"],
        "sandboxd/supervisor/libshortcut.so": [*library, root / "sandboxd/supervisor/shortcut.c"],
    }
    for name, arguments in made.items():
        (path := out / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be running
        command = [sys.executable, "-m", "ziglang", "cc", *_FLAGS, "-o", path, *arguments]
        subprocess.run(command, check=True)
        path.chmod(0o755)
    return list(made)


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":  # only the client runs here
            return
        root, machine = Path(self.root), platform.machine()
        if version == "editable":
            compile_all(root, root, machine)
            return
        self._out = tempfile.TemporaryDirectory()  # removed when the build ends
        for name in compile_all(root, Path(self._out.name), machine):
            build_data["force_include"][f"{self._out.name}/{name}"] = name
        build_data.update(pure_python=False, tag=f"py3-none-linux_{machine}")
