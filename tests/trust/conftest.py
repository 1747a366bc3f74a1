import pytest

from tests.trust.scenes import Till


@pytest.fixture
def till(tmp_path):
    return Till(tmp_path)
