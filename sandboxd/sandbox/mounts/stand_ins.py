"""Small programs that sandboxd puts in a sandbox, to say why the real one cannot do the job."""

import hashlib
import os
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sandboxd.sandbox.spec import Mount

OWN = "/.sandboxd"  # holds all that is made for a sandbox and has no usual place
DIRECTORY = f"{OWN}/bin"


def refusing(message: str) -> str:
    return f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(f'sandboxd: {message}')} >&2\nexit 126\n"


def advising(program: str, message: str) -> str:
    """Runs `program`. git swallows what a signing program says, so this writes to git's stderr."""
    return (
        f'#!/bin/sh\n{shlex.quote(program)} "$@" && exit\nstatus=$?\n'
        'case " $* " in *" -Y sign "* | *" -bsau "*)\n'
        f"    printf '%s\\n' {shlex.quote(f'sandboxd: {message}')} >>/proc/$PPID/fd/2\n"
        "esac\nexit $status\n"
    )


def mount(scripts: Mapping[str, str], state: Path) -> Mount:
    digest = hashlib.sha256(repr(sorted(scripts.items())).encode()).hexdigest()[:32]
    directory = state / "stand-ins" / digest
    if not directory.exists():
        directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=directory.parent))
        for name, text in scripts.items():
            (draft / name).write_bytes(os.fsencode(text))
            (draft / name).chmod(0o755)
        draft.chmod(0o755)
        draft.rename(directory)
    return Mount(str(directory), DIRECTORY, writable=False)
