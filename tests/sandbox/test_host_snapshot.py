from concurrent.futures import ThreadPoolExecutor

from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot


def test_threads_read_the_mounts_at_once():
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda _: HostSnapshot().resolve("/").path, range(5000))
        assert set(found) == {"/"}
