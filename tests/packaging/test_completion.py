"""Shell completion."""

import subprocess

import pytest

from tests.support import need


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("sandboxd doc", "doctor"),
        ("sandboxd service ins", "install"),
        ("sandboxd service install --gl", "--global"),
    ],
)
def test_bash_completes_once_completion_is_installed(own_daemon, line, offered):
    words = line.split()
    script = f"""
        sandboxd --install-completion >/dev/null
        source ~/.bashrc
        COMP_WORDS=({line}) COMP_CWORD={len(words) - 1}
        $(complete -p sandboxd | grep -o '_sandboxd[a-z_]*') sandboxd
        echo "${{COMPREPLY[*]}}"
    """
    output = subprocess.check_output([need("bash"), "-ec", script], env=own_daemon.env, text=True)
    assert output.split() == [offered]
    assert not own_daemon.pid
