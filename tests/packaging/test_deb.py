"""The Debian package. tests/vm installs it."""

import gzip
import os
import subprocess

import pytest

from tests.support import ROOT, need, toolbox

pytestmark = [pytest.mark.slow, pytest.mark.root, pytest.mark.timeout(900)]


def test_it_holds_what_a_user_needs_and_passes_lintian(tmp_path):
    kit = toolbox.installed("pythons") or pytest.skip("`make tools` installs the wheels")
    offline = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"{kit}/wheels",
    }
    env = offline | {"PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"]}
    subprocess.run([ROOT / "packaging/build-deb", tmp_path], env=env, check=True)
    (package,) = tmp_path.glob("*.deb")
    subprocess.run(["dpkg-deb", "--extract", package, root := tmp_path / "root"], check=True)
    for name, expected in {
        "lib/systemd/user/sandboxd.service": "ExecStart=/usr/lib/sandboxd/bin/sandboxd serve",
        "share/sandboxd/apparmor": "profile sandboxd /usr/lib/sandboxd/bin/sandboxd",
        "share/bash-completion/completions/sandboxd": "_SANDBOXD_COMPLETE",
        "share/zsh/vendor-completions/_sandboxd": "#compdef sandboxd",
    }.items():
        assert expected in (root / "usr" / name).read_text()
    page = gzip.decompress((root / "usr/share/man/man1/sandboxd-changes-apply.1.gz").read_bytes())
    assert rb"\-\-allow\-executed" in page
    lint = [
        need("lintian"),
        "--allow-root",
        "--fail-on",
        "error",
        "--display-level",
        ">=error",
        package,
    ]
    checked = subprocess.run(lint, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
