import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def author(tmp_path, monkeypatch):
    """Writes a server's files, and imports the first. They are forgotten after the test."""
    root = tmp_path / "server"

    def write(source, others=None, name="served"):
        files = {f"{name.replace('.', '/')}.py": source} | (others or {})
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(root)
        return importlib.import_module(name)

    yield write
    for name, module in list(sys.modules.items()):
        if str(root) in str(vars(module).get("__spec__")):
            del sys.modules[name]
