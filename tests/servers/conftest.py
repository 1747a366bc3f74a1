import json
import re

import pytest

from tests.shim.warm import warm_shim  # noqa: F401


@pytest.fixture
def configure(daemon):
    """Configures the shared daemon. Tests reuse names for other servers, so none is pinned."""

    def write(*parts):
        text = "\n".join(parts)
        names = re.findall(r"^\[servers\.([\w-]+)\]", text, re.MULTILINE)
        daemon.configure(f"[trust]\nunpinned = {json.dumps(names)}\n{text}")

    return write
