"""The C targets. Each file in c/ includes the source that it tests, and fakes some syscalls."""

import struct
import subprocess
from pathlib import Path

from sandboxd.launcher.spec import encode
from sandboxd.sandbox.native import launch_spec
from tests.support import ROOT

SOURCES = Path(__file__).with_name("c")
# A program that fails exits, and so frees nothing.
ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0", "UBSAN_OPTIONS": "print_stacktrace=1"}

_BIND = {"target": "/a", "origin": "host", "source": "/b", "access": "read", "mode": 0}
_SPEC = launch_spec.empty(b"filter") | {
    "binds": [_BIND | {"identity": (1, 2), "owner": (3, 4), "overlay": ""}],
    "links": {"/l": "a"},
    "ports": [80],
    "rlimits": {7: (1, -1)},
    "tracing": {
        "rules": [("/", 1)],
        "syscalls": [(2, 0, 2, 0, 1, 0, 0)],
        "second_filter": b"x",
        "hides_files": True,
        "max_threads": 9,
    },
}
# As image.c expands them: a region's kind, protection, first page and pages, then its runs.
_IMAGE = struct.pack("<4B2H", 1, 3, 0, 2, 4090, 8) + b"contents" + bytes(4) + bytes(4)

_LINKED = {
    "c_command": "packets.c",
    "c_paths": "tracer/redirects.c",
    "c_redirects": "tracer/paths.c",
}

SEEDS = {
    "c_redirects": [b".held\0/copy\x0012\0/b\0/c"],
    "c_spec": [encode(_SPEC)],
    "c_command": [b"\2/scratch\0echo\0hello\0A=b\0", b"\0/\0"],
    "c_paths": [b"/d/one/../f\0../b\0/d/two\0", b"\1b/./two/\0/b/\0one\0", b"/proc/1/fd\0.\0f\0"],
    "c_script": [b"#! /d/f  -x y \nbody", b"#!f\n"],
    "c_image": [_IMAGE, b"7f00-7f10 rw-p 00001000 08:01 42    /lib/a b.so\n"],
    "c_shortcut": [
        b"\1new\0\0new/file\0\1./a/b\0\0A.PEM\0\2c\0\0../d\0",
        b"\0a\0\5a\0\15a\0\4a\0\1b\0\14b\0",
    ],
}


def build(name, directory, compiler):
    """`compiler` brings a `main`: libFuzzer's, or replay.c."""
    flags = ["-std=gnu11", "-g", "-O1", "-w", f"-I{ROOT}/sandboxd"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    source, program = SOURCES / f"{name.removeprefix('c_')}.c", directory / name
    linked = [ROOT / "sandboxd/launcher/src" / _LINKED[name]] if name in _LINKED else []
    subprocess.run([*compiler, *flags, "-o", program, source, *linked], check=True)
    return program
