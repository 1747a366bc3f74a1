"""What the commands that govern have in common."""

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
    """A name or an id from the command line, fit for the wire."""
    if not text.strip():
        raise RequestError("a name or an id must not be empty")
    return text.strip().encode(errors="backslashreplace").decode()


def confirm(question: str) -> None:
    # An agent's shell is seldom a terminal, and the agent has just been told this very command.
    if sys.stdin is None or not sys.stdin.isatty():
        raise RequestError("the user must confirm this on a terminal; nothing was changed")
    if not typer.confirm(question, default=False, err=True):
        warn("nothing was changed")
        raise typer.Exit(1)
