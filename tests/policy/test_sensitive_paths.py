import pytest

from sandboxd.policy.sensitive_paths import credential_store


@pytest.mark.parametrize("name", [".ssh/id_ed25519", ".aws/credentials", ".vault-token", ".netrc"])
def test_well_known_credential_files_lie_in_a_store(name):
    assert credential_store(f"/home/me/{name}", "/home/me")
    assert not credential_store(f"/srv/{name}", "/home/me")
