"""SSH and signing work through a granted agent, and no key enters the sandbox."""

import getpass
import os
import subprocess

import pytest

from tests.support import mocks, need, wait_until

pytestmark = [pytest.mark.also_root, pytest.mark.slow]

COMMIT = "git commit -q --allow-empty -m signed"


@pytest.fixture
def agent(committer):
    """Holds ~/.ssh/key."""
    socket = committer.home.parent / "agent"
    with subprocess.Popen([need("ssh-agent"), "-Da", socket], stdout=subprocess.DEVNULL) as process:
        wait_until(socket.exists)
        committer.env["SSH_AUTH_SOCK"] = str(socket)
        committer.outside(
            "mkdir ~/.ssh; ssh-keygen -qN '' -t ed25519 -f ~/.ssh/key; ssh-add ~/.ssh/key"
        )
        yield
        process.terminate()


@pytest.fixture
def server(committer, agent):
    """sshd, started for each connection. It sees itself as an ordinary user, whoever runs it."""
    directory = committer.home.parent
    committer.outside(f"ssh-keygen -qN '' -t ed25519 -f {directory}/host")
    options = {
        "HostKey": directory / "host",
        "AuthorizedKeysFile": committer.home / ".ssh/key.pub",
        "StrictModes": "no",
    }
    command = [need("/usr/sbin/sshd"), "-i", "-f", os.devnull]
    command += [f"-o{name}={value}" for name, value in options.items()]
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)

    def serve(connection):
        subprocess.run(command, stdin=connection, stdout=connection, check=False)

    with mocks.TcpMock(serve) as mock:
        key = (directory / "host.pub").read_text()
        settings = f"""
            Host forge
              HostName localhost
              Port {mock.port}
              User {getpass.getuser()}
              IdentityFile ~/.ssh/key
              IdentitiesOnly yes
              SetEnv TOKEN=canary
        """
        committer.write({".ssh/known_hosts": f"[localhost]:{mock.port} {key}"})
        committer.write({".ssh/config": "Include hosts/*\n", ".ssh/hosts/forge": settings})
        yield mock


def grant(user, key):
    user.daemon.configure(f"[profiles.project]\n{key} = true")


def test_git_over_ssh_needs_the_grant_and_the_users_known_hosts(committer, server):
    script = (
        f"git ls-remote forge:{committer.project} main",
        "--network",
        f"localhost:{server.port}",
    )
    assert committer.attempt(*script).returncode
    grant(committer, "ssh_agent")
    assert committer.inside(*script) == committer.outside("git ls-remote . main")
    assert committer.attempt("grep -rsE 'canary|PRIVATE' ~ /etc/ssh /.sandboxd").stdout == ""
    committer.write({".ssh/known_hosts": ""})
    assert "Host key verification failed" in committer.attempt(*script).stderr


def test_a_granted_key_and_known_hosts_are_found_in_the_home(committer, server):
    url = f"ssh://{getpass.getuser()}@localhost:{server.port}{committer.project}"
    grants = [f"--read={committer.home}/.ssh/{name}" for name in ("key", "known_hosts")]
    script = f"GIT_SSH_COMMAND='ssh -i ~/.ssh/key' git ls-remote {url} main"
    refs = committer.inside(script, "--network", f"localhost:{server.port}", *grants)
    assert refs == committer.outside("git ls-remote . main")


def test_a_tool_can_use_the_agent_and_cannot_change_it(committer, agent):
    grant(committer, "ssh_agent")
    keys = committer.same("ssh-add -L")
    assert committer.attempt("ssh-add -D").returncode
    assert committer.attempt("ssh-keygen -qN '' -t ed25519 -f /tmp/k; ssh-add /tmp/k").returncode
    assert committer.outside("ssh-add -L") == keys


@pytest.mark.parametrize("scope", ["--global", "--local"])
@pytest.mark.parametrize("key", ["key", "key.pub"])
def test_signing_with_ssh_works_or_names_the_grant(committer, agent, key, scope):
    committer.outside(f"""
        echo "test@example.org $(cat ~/.ssh/key.pub)" >~/.ssh/signers
        git config --global gpg.ssh.allowedSignersFile '~/.ssh/signers'
        git config {scope} gpg.format ssh
        git config {scope} commit.gpgsign true
        git config {scope} user.signingkey ~/.ssh/{key}
    """)
    done = committer.attempt(COMMIT)
    assert done.returncode
    assert "ssh_agent = true" in done.stderr
    grant(committer, "ssh_agent")
    committer.inside(COMMIT)
    assert committer.same("git log --format='%G? %s'") == "G signed\nN first\n"


def test_signing_with_gpg_works_or_names_the_grant(committer):
    need("gpg-agent")
    committer.outside("""
        gpg -q --batch --passphrase '' --quick-gen-key 'Test User <test@example.org>' ed25519
        git config --global commit.gpgsign true
    """)
    try:
        done = committer.attempt(COMMIT)
        assert done.returncode
        assert "gpg_agent = true" in done.stderr
        grant(committer, "gpg_agent")
        committer.inside(COMMIT)
        assert committer.same("git log --format='%G? %s'") == "G signed\nN first\n"
        assert committer.attempt("gpg --batch --export-secret-keys | wc -c").stdout == "0\n"
    finally:
        committer.outside("gpgconf --kill gpg-agent")
    assert "gpgconf --launch" in committer.attempt(COMMIT).stderr
