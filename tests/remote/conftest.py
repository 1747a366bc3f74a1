import grpc
import pytest

from tests.support.daemon import Daemon
from tests.support.tls import Site


class Served(Site):
    """A site with one daemon."""

    def __init__(self, directory, daemon):
        super().__init__(directory)
        self.daemon = daemon

    def configure(self, *args, **options):
        self.daemon.configure(self.config(*args, **options))

    def channel(self):
        options = [("grpc.use_local_subchannel_pool", 1)]
        credentials = grpc.ssl_channel_credentials(self.ca.read_bytes())
        return grpc.secure_channel(self.address, credentials, options)

    @property
    def bearer(self):
        return [("authorization", f"Bearer {self.token}")]


@pytest.fixture(scope="package")
def _shared_site(tmp_path_factory):
    with Daemon() as daemon:
        site = Served(tmp_path_factory.mktemp("site"), daemon)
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
    return Served(tmp_path, own_daemon)
