"""What must hold of the record, and of the machine, after the soak's calls."""

import os
import re
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.soak.faults import LONG_LIVED, daemons, processes
from sandboxd.sandbox.native.cgroups import directories_of
from tests.daemon.wire import outcomes

WORD = re.compile(r"\bw\d+x\d+\b")
# What a daemon keeps on purpose, relative to the directory that has its home and the project.
_KEPT = re.compile(
    r"(home|project|sandboxd)|sandboxd/(sandboxd\.toml|run|run/daemon\.lock|state)"
    r"|sandboxd/state/(\w+\.db(-wal|-shm)?|\w+\.lock|daemon\.log(\.1)?|last-config\.log|[\w-]+)"
    r"|sandboxd/state/((homes|caches|write-grants|project-secrets)/.*|listings/\w+\.json)"
    # A killed call may leave what it was writing, as it would outside.
    r"|project/w\d+x\d+(/[ab])?|\."
)


def unrecorded(daemon, replies, ran):
    """`replies` are outcomes by call id. `ran` has the words of calls known to have run."""
    recorded, words = outcomes(daemon), Counter()
    with closing(sqlite3.connect(f"file:{daemon.dirs.database}?mode=ro", uri=True)) as database:
        for (body,) in database.execute("SELECT body FROM events WHERE kind = 'begun'"):
            words.update(set(WORD.findall(body)))
    found = [
        f"{call} was answered {outcome} and recorded {recorded.get(call)}"
        for call, outcome in replies.items() - recorded.items()
    ]
    found += [f"{call} has no end" for call, outcome in recorded.items() if not outcome]
    found += [f"{word} ran, and is not in the record" for word in ran if word not in words]
    found += [f"{word} began {count} times" for word, count in words.items() if count > 1]
    verified = daemon.cli("audit", "verify", timeout=None)
    return found + [verified.stdout + verified.stderr] * bool(verified.returncode)


def memory():
    """Of the processes that outlast calls, without mapped files: the kernel may drop those."""
    found = processes()
    sizes = {role: one.memory_info() for role in LONG_LIVED for one in found[role]}
    return {role: size.rss - size.shared for role, size in sizes.items()}


def held(daemon):
    """Processes, descriptors, cgroups and files, once they have been the same for a while."""
    last, since = None, 0
    while True:
        if (now := _held(daemon)) != last:
            last, since = now, time.monotonic()
        elif time.monotonic() > since + 3:  # a server runs on for 2.5 s after its reply
            return now
        time.sleep(0.3)


def _held(daemon):
    found = Counter(f"file {path}" for path in _files(daemon))
    for role, running in processes().items():
        found[f"process: {role}"] = len(running)
        for process in running:
            with suppress(OSError):
                links = set(Path(f"/proc/{process.pid}/fd").iterdir())
                names = [re.sub(r":\[\d+]$", "", str(link.readlink())) for link in links]
                # SQLite opens a database when it is first needed, and again at a checkpoint.
                found.update(
                    f"descriptor of the {role}: {one}" for one in names if ".db" not in one
                )
    found["cgroup"] = len(_cgroups())
    found["mount"] = Path("/proc/self/mountinfo").read_text().count(tempfile.gettempdir())
    return +found


def _files(daemon):
    root = daemon.project.parent
    for directory, directories, files in os.walk(tempfile.gettempdir()):
        for name in directories + files:
            path = os.path.relpath(os.path.join(directory, name), root)
            if not _KEPT.fullmatch(path):
                if name in directories:
                    directories.remove(name)
                yield re.sub(r"[0-9a-f]{8,}", "*", path)


def _cgroups():
    parents = map(Path, set(directories_of("self").values()))
    found = (path for parent in parents for path in parent.glob("sandboxd-*-*-*"))
    ours = [path for path in found if int(path.name.split("-")[2]) in daemons]
    return [directory for path in ours for directory, _, _ in os.walk(path)]
