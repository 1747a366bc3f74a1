import pytest

from tests.daemon.wire import Wire


@pytest.fixture
def wire(daemon):
    with Wire(daemon) as connected:
        yield connected
