"""With no setting, a Python server that is slow to start has its libraries preloaded."""

import json
import random

import pytest

from sandboxd.client import control
from sandboxd.config.config import parse
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.spec import Preload, Spec
from tests.servers.fixtures import SCRIPT, parked, run
from tests.support import wait_until

SLOW = "import os, time\nwhile time.process_time() < 0.25: pass\nmade = os.urandom(8).hex()\n"


@pytest.fixture
def serve(daemon, configure):
    def start(library=SLOW, first="", keys="", parked=1):
        packages = daemon.project / "site-packages"
        (packages / "app").mkdir(parents=True)
        (packages / "library.py").write_text(library)
        (packages / "app/__init__.py").write_text(f'"""An app."""\n__version__ = "1"\n{first}')
        (packages / "app/__main__.py").write_text("import library\nfrom . import server")
        (packages / "app/server.py").write_text(SCRIPT.read_text())
        configure(f"""
            [daemon]
            parked = {parked}
            [profiles.s]
            read = ["{packages}"]
            env.PYTHONPATH = "{packages}"
            [servers.s]
            command = ["/usr/bin/python3", "-m", "app"]
            profile = "s"
            {keys}
        """)
        return packages

    return start


def look(daemon):
    """Whether the call was preloaded, and what its library and its own code made."""
    result = run(daemon, "import library, os\n[library.made, ID, os.getenv('EARLY')]").check()
    return "preload" in result.report.enforced.layers, *json.loads(result.text)


def template(daemon):
    """Why there is none, once that is known."""

    def state():
        look(daemon)
        said = control.status(daemon.dirs)["templates"].get("s", "still running")
        return "still running" not in said and [said]

    return wait_until(state)[0]


def preloaded(daemon):
    return wait_until(lambda: (found := look(daemon))[0] and found)


def test_its_libraries_are_imported_once_and_its_own_code_runs_in_every_call(daemon, serve):
    packages = serve()
    assert not look(daemon)[0]
    first, second = preloaded(daemon), preloaded(daemon)
    assert first[1] == second[1]
    assert first[2] != second[2]
    (packages / "library.py").write_text("made = 'upgraded'")
    assert look(daemon)[1] == "upgraded"


def test_a_librarys_generators_are_fresh_in_every_call_unless_it_seeds_them(daemon, serve):
    serve(f"{SLOW}import random\nfresh, fixed = random.Random(), random.Random(1)\nrandom.seed(2)")

    def draw():
        code = "from library import *\n[one.random() for one in (fresh, fixed, random)]"
        result = run(daemon, code).check()
        return "preload" in result.report.enforced.layers and json.loads(result.text)

    first, second = wait_until(draw), wait_until(draw)
    assert first[0] != second[0]
    assert first[1:] == second[1:] == [random.Random(seed).random() for seed in (1, 2)]


def test_what_its_own_code_does_first_is_seen_by_a_library(daemon, serve):
    library = f"{SLOW}made = os.environ['EARLY']"
    serve(library, first="import os\nos.environ['EARLY'] = 'set'")
    assert preloaded(daemon)[1] == "set"


@pytest.mark.parametrize(
    ("effect", "why"),
    [("open('/tmp/made', 'w').write('x')", "scratch"), ("os.chdir('/tmp')", "directory")],
)
def test_a_library_whose_import_has_an_effect_is_imported_in_every_call(daemon, serve, effect, why):
    serve(SLOW + effect)
    assert why in template(daemon)
    assert not look(daemon)[0]


def test_it_can_be_turned_off_and_a_slow_server_gets_more_spares(daemon, serve):
    serve(keys="preload = false", parked=2)
    assert not look(daemon)[0]
    wait_until(lambda: parked(daemon) == 5)
    assert not look(daemon)[0]
    assert not control.status(daemon.dirs)["templates"]


@pytest.mark.anyio
async def test_a_call_that_began_before_a_reload_leaves_no_template(own_daemon):
    own_daemon.dirs.create()
    config = parse('[daemon]\ncgroups = "off"', "sandboxd.toml")
    old, new = (ConfigSnapshot.of(own_daemon.dirs, config) for _ in range(2))
    profile = config.profile("default", home="/nowhere", project=None)
    preload = Preload("s", ("/usr/bin/python3", "-m", "json.tool"))
    async with Sandboxes.open(old) as sandboxes:
        sandboxes.retire_spares(new)
        await sandboxes.plan(Spec(old, profile, "/usr/bin/python3", preload=preload))
        assert sandboxes.templates == {}
        await sandboxes.plan(Spec(new, profile, "/usr/bin/python3", preload=preload))
        assert sandboxes.templates == {"s": ""}
