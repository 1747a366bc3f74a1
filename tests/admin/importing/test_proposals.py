import re
import shlex

import pytest

from sandboxd.admin.importing.config_editor import masked_toml

DESKTOP = ".config/Claude/claude_desktop_config.json"
GIT = {"git_identity": True, "repository": True}
ASKS = {"ask_network": True}
TOKEN = "ghp_0123456789abcdefghij"


@pytest.fixture
def make_plan(machine):
    def make_plan(line, file=DESKTOP, **keys):
        command, *args = shlex.split(line.replace("@HOME", str(machine.home)))
        entry = {"command": command, "args": args} | keys
        return machine.make_plan(machine.put(file, {"mcpServers": {"s": entry}}))

    return make_plan


@pytest.fixture
def proposed(make_plan):
    def proposed(*arguments, **keys):
        plan = make_plan(*arguments, **keys)
        assert not plan.failed
        (addition,) = plan.additions.values()
        return addition.tables["profiles"]["s"], addition.tables["servers"]["s"]

    return proposed


@pytest.mark.parametrize(
    ("line", "profile"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem@1.2 @HOME/app", {"write": ["~/app"]}),
        ("uvx mcp-server-git --repository=@HOME/app", {"write": ["~/app"], **GIT}),
        ("python3 -m mcp_server_git", GIT),
        ("uvx mcp-server-fetch==2025.1.1", {"network": ["*"]}),
        ("/opt/venv/bin/mcp-server-time --local-timezone Europe/Oslo", {}),
        ("npx @modelcontextprotocol/server-memory", {}),
        ("mcp-server-postgres postgresql://localhost/db", {"network": ["localhost:5432"]}),
        (
            "mcp-server-postgres postgres://me@DB.corp:6432/db",
            {"network": ["db.corp:6432"], "internal_hosts": ["db.corp"]},
        ),
    ],
)
def test_a_well_known_server_gets_a_fitting_profile(proposed, line, profile):
    granted, server = proposed(line)
    assert (granted, server["lifetime"]) == (profile, "call")


def test_a_browser_keeps_its_sandbox_and_runs_without_a_display(proposed):
    profile, server = proposed("npx @playwright/mcp@latest --headless")
    assert (profile["network"], server["lifetime"]) == (["*"], "connection")
    assert server["command"][2:] == ["--headless", "--no-sandbox", "--isolated"]


def test_the_memory_server_keeps_its_file(proposed, machine):
    _, server = proposed("mcp-server-memory")
    assert (server["state"], server["env"]) == (True, {"MEMORY_FILE_PATH": "/state/memory.jsonl"})
    profile, server = proposed("mcp-server-memory", env={"MEMORY_FILE_PATH": "~/app/m.json"})
    assert profile == {"write": ["~/app"]}
    assert server["env"] == {"MEMORY_FILE_PATH": f"{machine.project}/m.json"}


def test_an_unknown_server_gets_only_what_it_names_and_lasts_a_connection(proposed, machine):
    machine.put("tool/package.json", "{}")
    machine.put("tool/dist/index.js", "")
    machine.put(".aws/credentials", "")
    env = {"API": "https://api.example.org/v1", "AWS": "~/.aws/credentials"}
    profile, server = proposed("node @HOME/tool/dist/index.js @HOME / @HOME/app", env=env)
    grants = {"also_read": ["~/tool"], "write": ["~/app"], "network": ["api.example.org"]}
    assert (profile, server["ask_paths"]) == (grants | ASKS, True)
    assert server["lifetime"] == "connection"


def test_a_script_in_the_home_directory_does_not_bring_it_along(proposed, machine):
    machine.put("server.py", "")
    assert proposed("python3 @HOME/server.py")[0]["also_read"] == ["~/server.py"]


def test_a_projects_server_is_scoped_to_it_with_its_paths_made_absolute(make_plan, machine):
    machine.put("app/server.py", "")
    plan = make_plan("python3 server.py ${workspaceFolder}", "app/.cursor/mcp.json")
    ((location, addition),) = plan.additions.items()
    server, project = addition.tables["servers"]["s"], str(machine.project)
    assert server["command"] == ["python3", f"{project}/server.py", project]
    assert server["projects"] == [project]
    assert plan.changes[location]["args"][-2:] == ["--project", project]


def test_a_users_server_follows_the_open_workspace(make_plan):
    plan = make_plan("mcp-server-filesystem ${workspaceFolder}", ".cursor/mcp.json")
    ((location, addition),) = plan.additions.items()
    assert addition.tables["profiles"]["s"] == {"write": ["{project}"]}
    assert plan.changes[location]["args"][-2:] == ["--project", "${workspaceFolder}"]


@pytest.mark.parametrize(
    ("file", "word", "meant"),
    [
        (DESKTOP, "${ZONE}", "${ZONE}"),
        (".claude.json", "${ZONE}-${UNSET:-x}-$ZONE", "UTC-x-$ZONE"),
        (".gemini/settings.json", "$ZONE-${ZONE}", "UTC-UTC"),
        (".cursor/mcp.json", "${env:ZONE}", "UTC"),
    ],
)
def test_variables_mean_what_they_mean_to_that_host(proposed, monkeypatch, file, word, meant):
    monkeypatch.setenv("ZONE", "UTC")
    assert proposed(f"server {word}", file)[1]["command"] == ["server", meant]


def test_a_token_becomes_a_secret_for_its_hosts_and_a_setting_does_not(proposed, machine):
    env = {"GITHUB_TOKEN": TOKEN, "DB": "postgres://me:pw@localhost/x", "AUTH": True, "PORT": 80}
    more = {"DB": "x", "MAX_TOKENS": "40000", "HTTPS_PROXY": "http://proxy.test:3128"}
    _, server = proposed("github-mcp-server stdio", env=env | more)
    assert server["env"] == {"DB": "x", "AUTH": "true", "PORT": "80", "MAX_TOKENS": "40000"}
    assert server["secrets"]["GITHUB_TOKEN"] == {
        "ask": True,
        "prefix": "ghp_",
        "file": f"{machine.dirs.config_dir}/secrets/s/GITHUB_TOKEN",
        "hosts": ["api.github.com", "raw.githubusercontent.com"],
    }
    secrets = proposed("unknown", env=env)[1]["secrets"]
    assert {name: list(one) for name, one in secrets.items()} == {
        "GITHUB_TOKEN": ["file", "ask", "prefix"],
        "DB": ["file"],
    }


def test_a_token_that_was_not_on_disk_is_not_put_there(proposed, monkeypatch):
    monkeypatch.setenv("MY_PAT", TOKEN)
    _, server = proposed("unknown", ".claude.json", env={"API_KEY": "${MY_PAT}"})
    assert server["secrets"] == {"API_KEY": {"env": "MY_PAT", "ask": True}}


def test_a_credential_among_the_arguments_is_not_shown(make_plan):
    plan = make_plan(f"x postgres://me:hunter2@db/x --api-key hunter3 --token=hunter4 {TOKEN}")
    text = masked_toml(next(iter(plan.additions.values())).tables)
    assert "postgres://me:***@db/x" in text
    assert "hunter" not in text
    assert TOKEN not in text


def test_docker_run_becomes_a_container_profile(proposed, machine):
    profile, server = proposed(
        "docker run -it --rm -e ZONE -eA=/projects/a/x --memory=1g -v @HOME/app:/projects/a "
        "--mount type=bind,src=/srv,dst=/projects/b,ro mcp/filesystem:1 /projects",
        env={"ZONE": "UTC", "UNUSED": "1"},
    )
    assert profile == {
        "backend": "container",
        "image": "mcp/filesystem:1",
        "write": ["~/app"],
        "read": ["/srv"],
        "limits": {"memory": "1g"},
    }
    assert server["args"] == [str(machine.project), "/srv"]
    assert server["env"] == {"ZONE": "UTC", "A": f"{machine.project}/x"}
    assert "command" not in server


def test_a_container_keeps_its_entry_point_volume_and_way_to_the_host(proposed):
    profile, server = proposed(
        "podman run -i --entrypoint serve -v data:/data acme/db --file=/data/db "
        "postgresql://host.docker.internal/db"
    )
    assert (server["command"][:2], server["state"]) == (["serve", "--file=/state/db"], True)
    assert profile["network"] == ["host.docker.internal:5432"]
    assert profile["resolve"] == {"host.docker.internal": "127.0.0.1"}


def test_a_container_without_a_network_gets_none(proposed):
    assert "network" in proposed("docker run -i mcp/fetch")[0]
    assert "network" not in proposed("docker run -i --network none mcp/fetch")[0]


@pytest.mark.parametrize(
    ("line", "keys", "cause"),
    [
        ("docker run -i --privileged x", {}, "nothing like --privileged"),
        ("docker run -i -p 80:80 x", {}, "nothing like -p"),
        ("docker run -v /run/engine.sock:/e.sock x", {}, "way out"),
        ("docker run --mount src=/srv,dst=/a,readonly=yes x", {}, "`readonly=yes`"),
        ("docker run -v /srv:/a:O x", {}, "`O`"),
        ("docker run -v data:/a:ro x", {}, "read-only"),
        ("docker exec -i x y", {}, "only `run`"),
        ("docker run -i -e", {}, "names no image"),
        ("x ${UNSET}", {}, "${UNSET}, which is not set here"),
        ("x ${input:folder}", {}, "only the host knows"),
        ("x", {"args": "-y server"}, "`args` must be a list"),
        ("x", {"command": ["npx", "y"]}, "`command` must be a string"),
        ("x", {"env": {"A": {}}}, "`env.A` may hold only text"),
        ("x", {"env": {"../TOKEN": TOKEN}}, "cannot name a variable"),
        ("x", {"args": ["a\0b"]}, "NUL"),
        ("x", {"args": ["\ud800"]}, "TOML"),
        ("x", {"envFile": "/nowhere"}, "/nowhere: cannot be read"),
    ],
)
def test_what_cannot_be_imported_says_why(make_plan, line, keys, cause):
    plan = make_plan(line, "mcp.json", **keys)
    assert not plan.changes
    assert cause in plan.failed["mcpServers", "s"]


@pytest.mark.parametrize(
    ("mount", "access"),
    [
        *(
            (f"--mount type=bind,src=/srv,dst=/a,{flag}", "read")
            for flag in ("ReadOnly", "RO", "readonly=True", "ro=1", "rw=false", '\\"readonly\\"')
        ),
        ("--mount=Type=bind,Source=/srv,Target=/a,READONLY=t", "read"),
        ("--volume=/srv:/a:Z,ro", "read"),
        ("--mount type=bind,src=/srv,dst=/a,ReadOnly=False", "write"),
        ("-v /srv:/a:rw,z", "write"),
    ],
)
def test_a_mount_keeps_its_access_however_it_is_spelt(proposed, mount, access):
    profile, _ = proposed(f"docker run -i {mount} x")
    assert profile == {"backend": "container", "image": "x", access: ["/srv"]} | ASKS


def test_an_entry_keeps_its_own_working_directory(proposed, machine):
    profile, server = proposed("unknown", cwd=str(machine.project), env={"HOME": str(machine.home)})
    assert (profile["workdir"], server.get("env"), server["state"]) == (
        "~/app",
        None,
        True,
    )


PEM = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBg\nc2VjcmV0dGFpbA==\n-----END PRIVATE KEY-----"


def test_an_env_file_is_read_whole(make_plan, machine):
    text = f'\ufeffPEM="{PEM}"\n\n# a\nexport A="x\\ty\\"z" # b\nB=\'$A\\n\'\nC=${{A}}#c\nurl=\n'
    file = machine.put("app/.env", text.replace("\n", "\r\n"))
    (addition,) = make_plan("mcp-server-time", envFile=str(file)).additions.values()
    assert list(addition.files.values()) == [PEM]
    env = addition.tables["servers"]["s"]["env"]
    assert env == {"A": 'x\ty"z', "B": "$A\\n", "C": "${A}#c", "url": ""}


@pytest.mark.parametrize("value", [PEM, f'"{PEM}', f"`{PEM}`", "MIIE\nc2VjcmV0dGFpbA=="])
@pytest.mark.parametrize("docker", [False, True])
def test_a_broken_env_file_is_refused_without_showing_it(make_plan, machine, value, docker):
    file = machine.put("app/.env", f"A=b\n\nKEY={value}\n")
    plan = (
        make_plan(f"docker run --env-file {file} x")
        if docker
        else make_plan("x", envFile=str(file))
    )
    (message,) = plan.failed.values()
    assert re.search(r"\.env:[3-5]: is not NAME=value", message)
    assert not re.search("c2Vj|MIIE", message)


def test_dockers_env_file_is_read_as_docker_does(proposed, machine):
    file = machine.put("app/.env", 'A="x" # y\nB=file\nZONE\n')
    _, server = proposed(f"docker run -e B=option --env-file {file} mcp/time", env={"ZONE": "UTC"})
    assert server["env"] == {"A": '"x" # y', "B": "option", "ZONE": "UTC"}


@pytest.mark.parametrize(
    ("line", "env", "written"),
    [
        ("uvx db --db-path @HOME/data/new.db", {}, ["~/data"]),
        ("uvx db --db-path=~/app/old.duckdb", {}, ["~/app"]),
        ("db", {"URL": "sqlite:///~/app/old.duckdb"}, ["~/app"]),
        ("uvx db --db-path ~/test.db", {}, ["~/test.db"]),
        ("uvx db --db-path ~/app/old.duckdb --read-only", {}, None),
        ("x --config ~/app/old.duckdb --route /v1/users", {}, None),
        ("x", {"OUTPUT_DIR": "~/out"}, ["~/out"]),
    ],
)
def test_what_a_server_is_pointed_at_it_can_use(proposed, machine, line, env, written):
    machine.put("app/old.duckdb", "")
    assert proposed(line, env=env)[0].get("write") == written


def test_a_proposed_read_gives_way_to_a_write_that_the_user_adds(machine):
    machine.put("app/conf/a.toml", "")
    entry = {"command": "x", "args": ["--config", f"{machine.project}/conf/a.toml"]}
    machine.write(machine.put(DESKTOP, {"mcpServers": {"s": entry}}))

    def read():
        return machine.editor().config.profile("s", home=str(machine.home), project=None).read

    assert read() == (f"{machine.project}/conf/a.toml",)
    config = machine.dirs.config
    config.write_text(config.read_text().replace("[profiles.s]", '[profiles.s]\nwrite = ["~/app"]'))
    assert read() == ()


def test_a_token_in_an_argument_or_a_json_header_becomes_a_placeholder(make_plan):
    header = '{"Authorization": "Bearer ntn_0123456789abcdefghij", "Version": "2022-06-28"}'
    env = {"HEADERS": header, "AUTH_MODE": "browser", "DB_HOST": "db.corp", "DB_PORT": "5433"}
    plan = make_plan("x --api-key ctx7sk-0123456789abcdef --auth azcli", env=env)
    (addition,) = plan.additions.values()
    server = addition.tables["servers"]["s"]
    assert "0123456789" not in str(addition.tables)
    assert re.fullmatch(
        r"x --api-key ctx7sk-sandboxd_\w+ --auth azcli", " ".join(server["command"])
    )
    assert re.fullmatch(
        header.replace("0123456789abcdefghij", r"sandboxd_\w+"), server["env"]["HEADERS"]
    )
    asks = {name: one.get("ask") for name, one in server["secrets"].items()}
    assert asks == {"API_KEY": True, "TOKEN": True, "AUTH_MODE": None}
    assert addition.tables["profiles"]["s"]["network"] == ["db.corp:5433"]
