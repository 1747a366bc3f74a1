from contextlib import closing

import pytest

from sandboxd.store.audit import Audit


@pytest.fixture
def path(own_daemon):
    """Where `own_daemon.cli` looks for the record. No daemon runs."""
    own_daemon.places.create()
    return own_daemon.places.database


@pytest.fixture
def audit(path):
    with closing(Audit(path)) as writer:
        yield writer
