"""Runs the command line in the test's own process, which saves its imports."""

import io
import os
import subprocess
import sys
from contextlib import chdir
from unittest import mock

import sandboxd.cli


def cli(daemon, *args, input="", cwd=None, env=None):
    """As `Daemon.cli`, for a command that builds no sandbox itself and sets no signal handler."""
    streams = {
        name: io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", write_through=True)
        for name, text in (("stdin", input), ("stdout", ""), ("stderr", ""))
    }
    argv, status = ["sandboxd", *map(str, args)], 0
    with (
        mock.patch.dict(os.environ, daemon.env | (env or {}), clear=True),
        mock.patch.multiple(sys, argv=argv, **streams),
        mock.patch("sandboxd.cli.gc"),
        chdir(cwd or daemon.project),
    ):
        try:
            sandboxd.cli.main()
        except SystemExit as end:
            status = end.code or 0
    out, err = (streams[name].buffer.getvalue().decode() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(argv, status, out, err)
