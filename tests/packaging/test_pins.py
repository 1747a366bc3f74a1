import re
import tomllib

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("pins", ["constraints.txt", "tests/toolbox/pythons/requirements.txt"])
def test_every_dependency_is_pinned(pins):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pinned = set(re.findall(r"^[\w-]+", (ROOT / pins).read_text(), re.MULTILINE))
    assert {re.match(r"[\w-]+", one)[0] for one in wanted} <= pinned, "run scripts/pin-versions"
