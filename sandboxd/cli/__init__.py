"""The command line: one file per command group, which parses, calls and prints.

Every module here whose name has no leading underscore is a command, and exposes a typer `app`.
It is imported only when that command runs, or when help or completion lists the commands.
A trailing underscore is dropped from the name, so `import_.py` is `sandboxd import`.
"""

import gc
import os
import sys

from sandboxd.base.errors import SandboxdError
from sandboxd.cli._without_typer import warn


def main() -> None:
    gc.set_threshold(20_000)  # imports make many objects and no garbage
    _fill_closed_streams()
    try:
        _run_plain(*sys.argv[1:])
        from sandboxd.cli import _group

        _group.run()
    except SandboxdError as error:
        warn(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # or Python would spend 0.1 s on collecting garbage as it exits


def _fill_closed_streams() -> None:
    """Opens /dev/null on closed standard streams, or a socket could become one."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    sys.stdin = sys.stdin or open(0)  # noqa: SIM115
    sys.stdout = sys.stdout or open(1, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w")  # noqa: SIM115


def _run_plain(name: str = "", *words: str) -> None:
    """Someone waits for these three to start, so typer handles only their help and errors."""
    if name == "run":
        from sandboxd.cli import _run

        if command := _run.parse(list(words)):
            _run.run(command)
    elif name == "mcp":
        from sandboxd.cli import _mcp

        if (options := _mcp.parse(list(words))) is not None:
            _mcp.serve(options)
    elif name == "serve" and not words and sys.platform == "linux":
        from sandboxd.base.paths import Dirs
        from sandboxd.daemon.server import serve

        serve(Dirs.find())
        sys.exit()
