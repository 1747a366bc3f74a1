from contextlib import closing

import pytest

from sandboxd.audit.writer import AuditWriter


@pytest.fixture
def path(own_daemon):
    """Where `own_daemon.cli` looks for the record. No daemon runs."""
    own_daemon.dirs.create()
    return own_daemon.dirs.database


@pytest.fixture
def audit(path):
    with closing(AuditWriter(path)) as writer:
        yield writer
