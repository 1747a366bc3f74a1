"""The command line: one file per command group, which parses, calls and prints.

Every module here whose name has no leading underscore is a command, and exposes a typer `app`.
It is imported only when that command runs, or when help or completion lists the commands.
A trailing underscore is dropped from the name, so `import_.py` is `sandboxd import`.
"""

import gc
import sys

from sandboxd.base.errors import SandboxdError
from sandboxd.cli._without_typer import warn


def main() -> None:
    gc.set_threshold(20_000)  # imports make many objects and no garbage
    if sys.argv[1:2] == ["run"]:
        from sandboxd.cli import _run

        # Importing typer would double a short command's time. It handles only help and errors.
        if plain := _run.parse(sys.argv[2:]):
            _run.run(plain)
    from sandboxd.cli._group import command

    try:
        command().main(prog_name="sandboxd")
    except SandboxdError as error:
        warn(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # or Python would spend 0.1 s on collecting garbage as it exits
