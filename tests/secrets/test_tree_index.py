import random
import shutil

import pytest

from sandboxd.base.errors import RequestError
from sandboxd.sandbox.secrets import inotify, tree_index
from sandboxd.sandbox.secrets.tree_index import TreeIndex


@pytest.mark.parametrize("watches", [0, 3, 1000])
def test_it_follows_random_changes(tmp_path, monkeypatch, watches):
    monkeypatch.setattr(inotify, "allowance", lambda: watches)
    index, chance = TreeIndex(str(tmp_path), ()), random.Random(watches)
    for step in range(150):
        if step == 120:
            index.stop_watching()
        for _ in range(chance.randrange(1, 6)):
            directories = [tmp_path, *sorted(p for p in tmp_path.rglob("*") if p.is_dir())]
            one, new = chance.choice(directories), chance.choice(directories) / chance.choice("abc")
            action = chance.randrange(8)
            if action < 3:
                new.mkdir(exist_ok=True)
            elif action < 5:
                (one / ".env").touch()
            elif action < 7 and not (new.exists() or new.is_relative_to(one)):
                one.rename(new)
            elif action == 7 and one != tmp_path:
                shutil.rmtree(one)
        if index.needs_refresh():
            index.refresh()
        assert index.paths == set(map(str, tmp_path.rglob(".env")))


def test_too_many_directories_are_refused_until_there_are_fewer(tmp_path, monkeypatch):
    monkeypatch.setattr(tree_index, "MAX_DIRECTORIES", 3)
    (tmp_path / "a/b/c").mkdir(parents=True)
    index = TreeIndex(str(tmp_path), ())
    for _ in range(2):
        with pytest.raises(RequestError, match="over 3 directories"):
            index.refresh()
    (tmp_path / "a/b/c").rmdir()
    assert index.refresh() == set()
    index.stop_watching()
