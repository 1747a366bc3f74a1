"""Hosts that refuse sandboxes, by the files that tell of it."""

import pytest

from sandboxd.sandbox.native.diagnosis import likely_cause

HEALTHY = {
    "proc/sys/kernel/osrelease": "6.8.0-45-generic",
    "proc/sys/kernel/unprivileged_userns_clone": "1",
    "proc/sys/kernel/apparmor_restrict_unprivileged_userns": "0",
    "proc/sys/user/max_user_namespaces": "63000",
}


def cause_on(root, files):
    for name, text in (HEALTHY | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return likely_cause(root)


def test_a_healthy_host_is_not_blamed(tmp_path):
    assert cause_on(tmp_path, {}) is None


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("proc/sys/kernel/osrelease", "5.4.0-200-generic", "5.12"),
        ("proc/sys/kernel/unprivileged_userns_clone", "0", "kernel.unprivileged_userns_clone=1"),
        ("proc/sys/user/max_user_namespaces", "0", "user.max_user_namespaces=16384"),
        (".dockerenv", "", "seccomp=unconfined"),
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1", "service apparmor"),
    ],
)
def test_each_cause_has_its_fix(tmp_path, monkeypatch, name, text, fix):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert fix in cause_on(tmp_path, {name: text}).fix
