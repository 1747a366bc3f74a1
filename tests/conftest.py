"""Seals the network, and provides the daemon fixtures and the rules for skipping."""

import os
import shlex
import signal
import sys

import hypothesis
import pytest

from tests.support import sealed

# First of all, while there is one thread. An xdist worker has two, so it is started sealed.
if "PYTEST_XDIST_WORKER" not in os.environ:
    try:
        sealed.seal()
    except OSError as error:
        raise pytest.UsageError(f"the tests need a network namespace: {error}") from None

from sandboxd.changes.store import remove
from tests.support import toolbox
from tests.support.daemon import Daemon
from tests.support.engine import engine, podman  # noqa: F401

# A script's background job ignores SIGINT, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.join([sys.executable, "-I", sealed.__file__, sys.executable])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    if sealed.is_sealed_by_root():
        return 1  # more would share one network namespace, and its ports
    return len(os.sched_getaffinity(0)) + 1  # a worker often waits


def pytest_addoption(parser):
    parser.addoption(
        "--needs-root", action="store_true", help="only the tests marked root or also_root"
    )


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    """Marks the container tests, and deselects those for the other kind of user: no skips."""
    other = "root" if os.geteuid() else "unprivileged"
    selected, deselected = [], []
    for item in items:
        if _needs_an_engine(item):
            item.add_marker("container")
        markers = {marker.name for marker in item.iter_markers()}
        wanted = markers & {"root", "also_root"} or not config.getoption("--needs-root")
        (selected if wanted and other not in markers else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def _needs_an_engine(item):
    """It has an engine's fixture, or a parameter that names the container back end."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in parameters if isinstance(value, str)}
    return bool({"engine", "podman"} & set(item.fixturenames) or "container" in names)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    toolbox.allowed = any(map(item.get_closest_marker, ("slow", "container")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI must run every test. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_daemon(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDBOXD_HOME", str(tmp_path_factory.mktemp("sandboxd")))
        for variable in list(os.environ):
            if variable.lower().endswith("_proxy") or variable == "CLAUDE_PROJECT_DIR":
                patch.delenv(variable)
        yield


@pytest.fixture(scope="session")
def _shared_daemon():
    with Daemon() as shared:
        yield shared


@pytest.fixture
def daemon(_shared_daemon, monkeypatch):
    """A running daemon with an empty config, home and project, shared within one worker."""
    _shared_daemon.configure("")
    if not _shared_daemon.pid:
        _shared_daemon.start()
    monkeypatch.setenv("SANDBOXD_HOME", _shared_daemon.env["SANDBOXD_HOME"])
    yield _shared_daemon
    _shared_daemon.close_clients()
    left = [one.parent for one in _shared_daemon.dirs.state.glob("changes/*/manifest.json")]
    for path in [*left, *_shared_daemon.home.glob("*"), *_shared_daemon.project.glob("*")]:
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            remove(path)
    _shared_daemon.forget_write_grants()
    _shared_daemon.check_log()


@pytest.fixture
def own_daemon(monkeypatch):
    """A new daemon, not yet started, for a test that stops, kills or counts."""
    with Daemon() as own:
        monkeypatch.setenv("SANDBOXD_HOME", own.env["SANDBOXD_HOME"])
        yield own
