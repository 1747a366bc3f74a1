import os
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from guest import SANDBOXD, configure, journal, sh

import sandboxd
from sandboxd.base.paths import Dirs

pytest.register_assert_rewrite("work")


@pytest.fixture(scope="module")
def service():
    configure()
    sh(SANDBOXD, "service", "install")
    yield
    sh(SANDBOXD, "service", "uninstall")
    assert "Traceback" not in journal(), journal()


@pytest.fixture(scope="module")
def on_demand():
    """No service, so the first client starts a daemon."""
    configure()
    yield
    sh(SANDBOXD, "stop")
    if (log := Dirs.find().log).exists():  # the tests that were selected may have needed none
        assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def project():
    with tempfile.TemporaryDirectory(dir=Path.home()) as directory:
        yield Path(directory)


@pytest.fixture
def client(project):
    configure()
    os.environ["PATH"] = f"{SANDBOXD.parent}:/usr/bin:/bin:/usr/sbin"
    with sandboxd.Client(project=project) as client:
        yield client


@pytest.fixture(scope="session")
def mock_port():
    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello")

    with ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()
