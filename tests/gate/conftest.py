import pytest

from tests.gate.scenes import Till


@pytest.fixture
def till(tmp_path):
    return Till(tmp_path)
