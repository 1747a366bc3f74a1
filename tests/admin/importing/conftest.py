import json
import textwrap
from contextlib import ExitStack

import pytest

from sandboxd.admin.importing import importer
from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.admin.importing.host_config import HostConfig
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

    def editor(self):
        return ConfigEditor(self.dirs, str(self.home))

    def make_plan(self, path, editor=None, ask=True):
        return importer.make_plan(HostConfig(path, self.home), editor or self.editor(), (), ask=ask)

    def write(self, path, ask=True):
        editor = self.editor()
        plan = self.make_plan(path, editor, ask)
        assert not plan.failed
        with ExitStack() as undo:
            editor.write_secrets(undo, lambda prompt, _: f"typed for {prompt}")
            backup = importer.apply(plan, editor, undo) if plan.changes else None
            undo.pop_all()
        return backup

    def undo(self, path):
        said = []
        importer.undo_import(path, self.editor(), said.append)
        return said

    def config(self):
        return self.editor().config.document.data

    def entries(self, path):
        return {one.name: one.table for one in HostConfig(path, self.home).entries.values()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for variable in ("SANDBOXD_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return Machine(tmp_path)
