import pytest

from tests.servers.remote.beds import McpMock


@pytest.fixture
def mock():
    with McpMock() as server:
        yield server
