"""`release` is each earlier release in turn, ready to run. ./archive adds one."""

from pathlib import Path

import pytest

from tests.release.releases import Release

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(scope="session", params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))
