import json
from pathlib import Path

import grpc
import pytest

import sandboxd
from tests.support.daemon import Daemon
from tests.support.mcp_host import Host
from tests.support.tls import Site


class Served(Site):
    """A site with one daemon."""

    def __init__(self, directory, daemon, elsewhere):
        super().__init__(directory)
        self.daemon, self.elsewhere = daemon, elsewhere

    def configure(self, *args, **options):
        self.daemon.configure(self.config(*args, **options))

    def client(self, **options):
        return sandboxd.Client(**self.options | options)

    def cli(self, *args, env=None, **options):
        """As on another machine, where a local daemon would be seen to start."""
        result = self.elsewhere.cli(*args, env=self.env | (env or {}), **options)
        assert not self.elsewhere.dirs.state.exists()
        return result

    def host(self, *args, env=None, **options):
        return Host(self.elsewhere, *args, env=self.env | (env or {}), **options)

    def channel(self):
        options = [("grpc.use_local_subchannel_pool", 1)]
        credentials = grpc.ssl_channel_credentials(self.ca.read_bytes())
        return grpc.secure_channel(self.address, credentials, options)

    @property
    def bearer(self):
        return [("authorization", f"Bearer {self.token}")]


@pytest.fixture(scope="package")
def _shared_site(tmp_path_factory):
    with Daemon() as daemon, Daemon() as elsewhere:
        site = Served(tmp_path_factory.mktemp("site"), daemon, elsewhere)
        site.configure()
        daemon.start()
        yield site


@pytest.fixture
def site(_shared_site):
    """A running daemon that listens on TCP."""
    _shared_site.configure()
    yield _shared_site
    _shared_site.daemon.check_log()


@pytest.fixture
def own_site(own_daemon, tmp_path):
    """Its daemon is not yet configured or started."""
    with Daemon() as elsewhere:
        yield Served(tmp_path, own_daemon, elsewhere)


@pytest.fixture(scope="session")
def counter():
    """The config of a kept server, whose tool is `counter_count`."""
    source = json.dumps(Path(__file__).with_name("counter_server.py").read_text())
    return f"""
        [servers.counter]
        command = ["python3", "-c", {source}]
        lifetime = "connection"
        prefix = "counter_"
    """
