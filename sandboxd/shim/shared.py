"""The process that serves all stdio front ends of one MCP host, and ends with the last of them.

Its standard input is the listening socket, and its argument is that socket's name.
"""

import gc
import os
import socket
import sys
from contextlib import suppress

from sandboxd.base.paths import Dirs


def main(name: str) -> None:
    dirs = Dirs.find()
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()  # imports allocate much and free nothing
    try:
        from sandboxd.shim import quick_import

        quick_import.prepare()
        from sandboxd.shim import stdio

        gc.freeze()
        gc.enable()
        stdio.serve_all(dirs, listener)
    finally:
        # While it still listens, or the name could already be a successor's.
        with suppress(FileNotFoundError):
            (dirs.runtime / name).unlink()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
