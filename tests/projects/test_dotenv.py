"""A call that may have skipped a hidden `.env` in silence is told."""


def test_a_quiet_loader_is_told_of_and_other_commands_are_not(committer):
    load = "#!/bin/sh\ntest -r .env && . ./.env\necho ${PORT:-80}\n"
    files = {".env": "PORT=8080\n", "start.sh": load, "other.sh": "#!/bin/sh\necho process.env\n"}
    committer.write(
        files | {"package.json": '{"dependencies": {"dotenv": "1"}}'}, committer.project
    )
    for script in ("./start.sh", "true\nsh start.sh", "node() { :; }; node app.js"):
        done = committer.attempt(script)
        assert done.returncode == 0
        assert f"{committer.project}/.env" in done.stderr
    for script in ("git status", "cat start.sh package.json", "./other.sh"):
        assert committer.attempt(script).stderr == ""
    allowed = committer.attempt("./start.sh", "--read", committer.project / ".env")
    assert (allowed.stdout, allowed.stderr) == ("8080\n", "")
