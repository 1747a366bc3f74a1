"""Helpers for the commands that use the daemon's TrustService."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from sandboxd.base.errors import RequestError
from sandboxd.cli._output import warn
from sandboxd.client.connector import daemon_channel
from sandboxd.rpc.v1.trust_pb2_grpc import TrustServiceStub


@contextmanager
def trust_service() -> Iterator[TrustServiceStub]:
    with daemon_channel() as channel:
        yield TrustServiceStub(channel)


def word(text: str) -> str:
    """Trims a name or an id from the command line, and makes it valid UTF-8."""
    if not text.strip():
        raise RequestError("a name or an id must not be empty")
    return text.strip().encode(errors="backslashreplace").decode()


def confirm(question: str) -> None:
    # Require a terminal, so that an agent cannot approve its own call from its shell.
    if not sys.stdin.isatty():
        raise RequestError("the user must confirm this on a terminal; nothing was changed")
    if not typer.confirm(question, default=False, err=True):
        warn("nothing was changed")
        raise typer.Exit(1)
