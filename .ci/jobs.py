"""Which of the long jobs are due: those whose files differ from when they last passed.

    jobs.py due [--all]   prints a line for each such job: its name and the digest of its files
    jobs.py record        reads such lines, and notes in .ci/passed that they passed

CI gets a clone of many new commits and is told of no base, so the history cannot say what changed.
The committed file .ci/passed can. Whatever is in doubt is due.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = ROOT / ".ci/passed"

# Each entry is a file or a directory.
EVERY_JOB = """
    .ci/run .ci/jobs.py Makefile constraints.txt pyproject.toml scripts/install-system-packages
    tests/conftest.py tests/support tests/toolbox
"""
JOBS = {
    "containers": """
        sandboxd/supervisor
        images sandboxd/sandbox sandboxd/launcher sandboxd/policy/syscalls.py sandboxd/cli/image.py
        sandboxd/admin/doctor.py sandboxd/admin/importing/docker.py tests/sandbox
    """,
    "guest": """
        systemd sandboxd/launcher sandboxd/sandbox/native sandboxd/sandbox/usage
        sandboxd/sandbox/container sandboxd/admin/doctor.py sandboxd/base/paths.py
        sandboxd/base/systemctl.py sandboxd/cli/service.py sandboxd/client/starter.py
        sandboxd/daemon/systemd.py sandboxd/sandbox/landlock sandboxd/supervisor/broker
        packaging tests/vm
    """,
    "kubernetes": """
        .dockerignore charts images/daemon tests/kubernetes tests/vm/boot tests/vm/build-image
        sandboxd/client sandboxd/config/sections/listen.py sandboxd/daemon/lifetime.py
        sandboxd/daemon/listener.py sandboxd/daemon/probes.py sandboxd/daemon/remote_service.py
        sandboxd/egress/own_addresses.py sandboxd/gate/remote_callers.py sandboxd/launcher
        sandboxd/policy/sensitive_paths.py sandboxd/sandbox/landlock sandboxd/supervisor/broker
    """,
    "benchmarks": """
        benchmarks sandboxd/audit/format.py sandboxd/base/database.py
        sandboxd/sandbox/native/cgroups.py tests/daemon/load.py tests/daemon/wire.py
    """,
}
# The slow tests in tests/NAME are a job, which covers them, sandboxd/NAME and these.
SLOW = {
    "admin": "sandboxd/servers/packages sandboxd/servers/recipes.toml sandboxd/sandbox/syscalls",
    "cli": "sandboxd/daemon/desktop.py sandboxd/gate/approval sandboxd/client/control.py",
    "audit": "sandboxd/admin/reporting",
    "export": "examples/rollout sandboxd/audit sandboxd/daemon/exporter.py sandboxd/config",
    "hosts": "sandboxd/admin/setup sandboxd/tools sandboxd/shim sandboxd/daemon/replies.py",
    "compat": "sandboxd/sandbox/mounts sandboxd/policy/syscalls.py sandboxd/config/builtin.toml",
    "daemon": "protos sandboxd/launcher",
    "packaging": "hatch_build.py packaging images protos systemd sandboxd/base/paths.py",
    "remote": "protos hatch_build.py sandboxd/client sandboxd/shim sandboxd/daemon sandboxd/gate",
    "servers": "sandboxd/sandbox/mounts sandboxd/policy/syscalls.py sandboxd/sandbox/landlock",
    "supervisor": "sandboxd/launcher sandboxd/sandbox/landlock",
    "fuzz": "sandboxd/launcher sandboxd/supervisor/shortcut.c sandboxd/sandbox/native/preload",
    "test_soak.py": "benchmarks/soak",
    "test_demo.py": "examples",
    "test_examples.py": "examples protos sandboxd/client/functions",
}


def jobs():
    """{name: the paths that it covers}."""
    found = {name: (EVERY_JOB + paths).split() for name, paths in JOBS.items()}
    for path in sorted(ROOT.glob("tests/**/*.py")):
        text, relative = path.read_text(), path.relative_to(ROOT)
        if re.search(r"\b(engine|podman)[,)]|mark\.container\b", text):
            found["containers"].append(str(relative))
        if re.search(r"mark\.slow\b", text):
            area = relative.parts[1]
            source = [f"sandboxd/{area}"] if (ROOT / "sandboxd" / area).exists() else []
            others = (EVERY_JOB + SLOW.get(area, "")).split()
            found[f"tests/{area}"] = [f"tests/{area}", *source, *others]
    return found


def digest(paths):
    """Of the files as they are on disk, committed or not. None if that cannot be told."""
    if missing := [path for path in paths if not (ROOT / path).exists()]:
        print(f".ci/jobs.py names {missing[0]}, which does not exist", file=sys.stderr)
        return None
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths]
    try:
        names = subprocess.check_output(command, cwd=ROOT).decode().split("\0")
    except (OSError, subprocess.CalledProcessError):
        return None
    files = sorted({name for name in names if (ROOT / name).is_file()})
    total = hashlib.sha256()
    for name in files:
        total.update(f"{name}\0".encode() + hashlib.sha256((ROOT / name).read_bytes()).digest())
    return total.hexdigest()[:16] if files else None


def parse(text):
    return dict(words for line in text.splitlines() if len(words := line.split()) == 2)


def main(arguments):
    passed = parse(PASSED.read_text()) if PASSED.exists() else {}
    match arguments:
        case ["due"] | ["due", "--all"]:
            for name, paths in jobs().items():
                now = digest(paths)
                if "--all" in arguments or not now or now != passed.get(name):
                    print(name, now or "unknown")
        case ["record"]:
            passed |= parse(sys.stdin.read())
            lines = [f"{name} {passed[name]}\n" for name in sorted(passed.keys() & jobs().keys())]
            PASSED.write_text("".join(lines))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
