"""`sandboxd service install` where things are not at their usual places."""

import os
from pathlib import Path

from guest import SANDBOXD, sandboxd_json, sh, unit


def test_the_service_follows_directories_that_only_the_shell_knows_of(project):
    moved = os.environ | {"XDG_CONFIG_HOME": f"{project}/100% my config"}
    sh(SANDBOXD, "service", "install", env=moved)
    try:
        path = sandboxd_json("status", env={})["config_path"]
        assert path == f"{project}/100% my config/sandboxd/sandboxd.toml"
    finally:
        sh(SANDBOXD, "service", "uninstall", env=moved)
    assert unit("LoadState") == "not-found"


def test_a_service_whose_program_is_gone_says_how_to_mend_it():
    text = sh(SANDBOXD, "service", "unit").stdout.replace(str(SANDBOXD), "/gone/sandboxd")
    file = Path.home() / ".config/systemd/user/sandboxd.service"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    sh("systemctl", "--user", "daemon-reload")
    try:
        refused = sh(SANDBOXD, "run", "--", "true", check=False)
        assert refused.returncode
        assert "run `sandboxd service install`" in refused.stderr
        sh(SANDBOXD, "service", "install")
        sh(SANDBOXD, "run", "--", "true")
    finally:
        sh(SANDBOXD, "service", "uninstall")
