import json
import textwrap
from contextlib import ExitStack

import pytest

from sandboxd.admin.importing import takeover
from sandboxd.admin.importing.draft import Draft
from sandboxd.admin.importing.host_file import HostFile
from sandboxd.base.paths import Dirs


class Machine:
    """A home directory with hosts' configs. Its imports skip the trial start."""

    def __init__(self, root):
        self.home, self.project = root / "home", root / "home/app"
        self.project.mkdir(parents=True)
        self.dirs = Dirs.under(root / "sandboxd")

    def put(self, name, content):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(content) if isinstance(content, str) else json.dumps(content)
        path.write_bytes(text.encode())
        return path

    def draft(self):
        return Draft(self.dirs, str(self.home))

    def plan(self, path, draft=None, ask=True):
        return takeover.plan(HostFile(path, self.home), draft or self.draft(), (), ask=ask)

    def write(self, path, ask=True):
        draft = self.draft()
        made = self.plan(path, draft, ask)
        assert not made.failed
        with ExitStack() as undo:
            draft.keep_secrets(undo, lambda prompt, _: f"typed for {prompt}")
            backup = takeover.carry_out(made, draft, undo) if made.changes else None
            undo.pop_all()
        return backup

    def undo(self, path):
        said = []
        takeover.take_back(path, self.draft(), said.append)
        return said

    def config(self):
        return self.draft().config.document.data

    def entries(self, path):
        return {one.name: one.table for one in HostFile(path, self.home).entries.values()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for variable in ("SANDBOXD_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return Machine(tmp_path)
