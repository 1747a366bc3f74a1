"""A remote caller gets what its client lists, and nothing of the daemon's machine."""

import json

import pytest

import sandboxd
from tests.cli.in_process import cli
from tests.support.mcp_host import Host, report, text

YES = {"action": "accept", "content": {}}


def test_only_listed_profiles_and_tools_are_given(site):
    app = 'profiles = ["small"]\nallow = ["run_python"]\nrun = true'
    site.configure("[profiles.small]\n[profiles.smaller]", app=app)
    with site.client() as client:
        assert client.run(["true"], profile="small").check()
        assert [tool["name"] for tool in client.tools()] == ["run_python"]
        for profile in (None, "smaller", "smallerr"):
            refusal = client.run(["true"], profile=profile).report
            assert refusal.outcome == "denied"
            assert "its own (small)" in refusal.reason
            assert "did you mean" not in refusal.reason
        with pytest.raises(sandboxd.UnknownToolError):
            client.call("run_shell", {"command": "true"})
        site.configure(app="run = true")
        assert "list `profiles`" in client.run(["true"]).report.reason
        site.configure(app='run = false\nprofiles = ["default"]')
        assert client.run(["true"]).report.outcome == "denied"


def test_the_shim_chooses_only_a_listed_profile(site):
    site.configure("[profiles.a]\n[profiles.b]", app='profiles = ["a"]\nallow = ["*"]')
    with site.host("--profile", "a") as allowed, site.host("--profile", "b") as refused:
        assert report(allowed.call("run_shell", {"command": "true"}))["enforced"]["profile"] == "a"
        assert "may not use the profile 'b'" in text(refused.call("run_shell", {"command": "true"}))


def test_a_stored_token_needs_a_table_of_its_own(site):
    created = cli(site.daemon, "tokens", "create", "app", "--json")
    with site.client(token=json.loads(created.stdout)["token"]) as client:
        assert client.run(["true"]).check()
        config = site.config()
        site.daemon.configure(config[: config.index("[clients.app]")])
        with pytest.raises(sandboxd.DeniedError, match=r"no \[clients.app\]"):
            client.run(["true"])


def test_no_token_makes_it_one_of_the_local_callers_without_a_name(site):
    """It would have their tools, and share their servers' state."""
    site.configure('[clients.default]\nallow = ["*"]')
    secret = json.loads(cli(site.daemon, "tokens", "create", "--json").stdout)["token"]
    with site.client(token=secret) as client, pytest.raises(sandboxd.DeniedError, match="NAME"):
        client.tools()


@pytest.mark.parametrize(
    "line",
    [
        'read = ["{project}"]',
        "toolchains = true",
        "git_identity = true",
        "ssh_agent = true",
        "gpg_agent = true",
        "publish = [3000]",
        'overlay = ["~"]',
    ],
)
def test_a_profile_that_needs_the_daemons_user_is_refused_even_if_listed(site, line):
    tool = '[tools.t]\ncommand = ["true"]\nprofile = "p"'
    site.configure(f"[profiles.p]\n{line}\n{tool}", app='profiles = ["p"]\nallow = ["*"]')
    with site.client() as client:
        for result in (client.run(["true"], profile="p"), client.call("t")):
            assert result.report.outcome == "denied"
            assert "use a profile without it" in result.report.reason
        assert "t" not in [tool["name"] for tool in client.tools()]


def test_naming_a_program_mounts_nothing(site):
    (script := site.daemon.home / "private.sh").write_text("#!/bin/sh\necho private")
    script.chmod(0o755)
    assert site.daemon.run([script]).stdout == b"private\n"
    with site.client() as client:
        assert client.run([str(script)]).exit_code == 127
        assert client.run([script.name]).exit_code == 127
        site.configure(listen=f'search_path = ["{script.parent}"]')
        assert client.run([script.name]).stdout == b"private\n"


def test_no_hint_tells_which_files_exist(site, counter):
    (file := site.daemon.home / "there").touch()
    site.configure(counter)
    with site.client() as remote, site.daemon.client(name="app") as local:
        for call in (
            ("run_shell", {"command": f"cat {file}"}),
            ("counter_count", {"path": str(file)}),
        ):
            assert local.call(*call).report.denials
            result = remote.call(*call)
            assert result.is_error
            assert not result.report.denials
            assert "profile" not in result.text
        site.configure(counter + "ask_paths = true")
        assert "ask_paths = false" in remote.call("counter_count", {"path": str(file)}).text


def test_the_listeners_secrets_stay_hidden_under_a_grant(site):
    site.configure(f'[profiles.default]\nread = ["{site.directory}"]')
    with site.client() as client:
        for _ in range(2):
            script = f"cd {site.directory}; cat ca.pem tokens/app tokens/..*/app tls/tls.key"
            said = client.run(["sh", "-c", script]).stdout.decode()
            assert said == site.ca.read_text()
            site.mount_tokens(site.token)


def test_a_remote_host_approves_a_call_but_cannot_change_the_config(site, counter):
    site.configure(
        counter + "labels.destructive = true", app='allow = ["*"]\nask = ["@destructive"]'
    )
    with site.host(on_elicit=lambda _: YES) as remote:
        assert report(remote.call("counter_count"))["outcome"] == "ok"
    with Host(site.daemon, "--client", "app", on_elicit=lambda _: YES) as local:
        local.call("counter_count")
    assert "always" in json.dumps(local.questions).lower()
    assert "always" not in json.dumps(remote.questions).lower()


def test_a_remote_host_is_not_asked_to_widen_a_profile(site):
    site.configure('[trust]\napproval_wait = "0.05s"\n[profiles.default]\nask_network = true')
    code = "import urllib.request as r; r.urlopen('http://unlisted.test', timeout=20)"
    with site.host(on_elicit=lambda _: YES) as remote:
        assert "sandboxd approve" in text(remote.call("run_python", {"code": code}))
    with Host(site.daemon, "--client", "app", on_elicit=lambda _: {"action": "decline"}) as local:
        local.call("run_python", {"code": code})
    assert (len(remote.questions), len(local.questions)) == (0, 1)


def test_an_idempotency_key_is_refused_unless_this_is_the_only_daemon(site):
    arguments = {"command": "echo $RANDOM$RANDOM"}
    other = '[clients.other]\nallow = ["*"]'
    with site.client() as client:
        refused = client.call("run_shell", arguments, idempotency_key="k")
        assert refused.report.outcome == "denied"
        assert "only_daemon = true" in refused.text
        site.configure(other, listen="only_daemon = true")
        theirs = site.daemon.client(name="other").call("run_shell", arguments, idempotency_key="k")
        first, again = (client.call("run_shell", arguments, idempotency_key="k") for _ in range(2))
    assert theirs.report.outcome == "ok"
    assert first.report.replay_of is None
    assert again.report.replay_of == first.report.call_id


def test_replay_decides_a_remote_command_by_its_clients_profiles(own_site):
    own_site.configure()
    own_site.daemon.start()
    with own_site.client() as client:
        client.run(["true"]).check()
    assert cli(own_site.daemon, "profile", "replay").returncode == 0
    own_site.configure(app='profiles = ["public-web"]\nrun = true')
    assert "`profiles`" in cli(own_site.daemon, "profile", "replay").stdout
