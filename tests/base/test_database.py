from contextlib import closing

import psutil
import pytest

from sandboxd.base import database
from sandboxd.base.database import Database
from sandboxd.base.errors import HostError
from tests.audit.records import edit

FIRST = ["CREATE TABLE notes (text TEXT)", "INSERT INTO notes VALUES ('kept')"]
SECOND = ["ALTER TABLE notes ADD COLUMN author TEXT DEFAULT 'nobody'"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "notes.db"


def rows(path, migrations, query="SELECT * FROM notes", **options):
    with closing(Database.open(path, migrations, **options)) as opened, opened.reading() as db:
        return db.execute(query).fetchall()


def test_each_migration_runs_once_and_in_order(path):
    assert rows(path, [FIRST]) == rows(path, [FIRST]) == [("kept",)]
    assert rows(path, [FIRST, SECOND]) == [("kept", "nobody")]
    assert rows(path, [FIRST, SECOND], "PRAGMA user_version") == [(2,)]


def test_a_failed_migration_changes_nothing(path):
    rows(path, [FIRST])
    with pytest.raises(HostError, match="syntax"):
        Database.open(path, [FIRST, ["DELETE FROM notes", "NONSENSE"]])
    assert rows(path, [FIRST]) == [("kept",)]


def test_a_transaction_that_raises_is_rolled_back(path):
    with closing(Database.open(path, [FIRST])) as database:
        statements = ["DELETE FROM notes", "NONSENSE"]
        with pytest.raises(HostError), database.writing() as connection:
            list(map(connection.execute, statements))
        with database.reading() as connection:
            assert connection.execute("SELECT * FROM notes").fetchall() == [("kept",)]


@pytest.mark.parametrize(("durable", "level"), [(False, 1), (True, 2)])
def test_durability_is_chosen_by_the_store(path, durable, level):
    query = "SELECT * FROM pragma_synchronous, pragma_journal_mode"
    assert rows(path, [FIRST], query, durable=durable) == [(level, "wal")]


def test_files_are_private_even_when_restored_with_a_wider_mode(tmp_path):
    path = tmp_path / "odd name?#%20.db"
    for _ in range(2):
        with closing(Database.open(path, [FIRST])):
            assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 3
        path.chmod(0o644)


@pytest.mark.parametrize("opener", [Database.open, Database.open_to_read])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit(path, "PRAGMA user_version = 7"), "newer sandboxd"),
        (lambda path: edit(path, "PRAGMA user_version = 0"), "other program"),
        (lambda path: path.write_text("not a database\n" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
    ],
    ids=["newer", "foreign", "garbage", "truncated"],
)
def test_an_unusable_file_is_refused_and_left_untouched(path, opener, spoil, message):
    rows(path, [FIRST])
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(HostError, match=message):
        opener(path, [FIRST])
    assert path.read_bytes() == before


def test_reading_creates_nothing(path):
    assert Database.open_to_read(path, [FIRST]) is None
    assert not path.exists()
    path.touch()
    assert Database.open_to_read(path, [FIRST]) is None


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(HostError, match="No such file"):
        Database.open(tmp_path / "absent" / "store.db", [FIRST])


def test_a_store_on_a_network_file_system_has_no_write_ahead_log(path, monkeypatch):
    assert rows(path, [FIRST], "PRAGMA journal_mode") == [("wal",)]
    kinds = {mount.fstype for mount in psutil.disk_partitions(all=True)}
    monkeypatch.setattr(database, "_REMOTE", kinds)
    assert rows(path, [FIRST], "PRAGMA journal_mode") == [("truncate",)]
    assert rows(path, [FIRST]) == [("kept",)]
