"""Descriptions and results, as an MCP host gets them."""

import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.daemon.structured_notes import allowing_notes, with_notes
from sandboxd.tools.paging import Pages
from tests.servers.fixtures import server
from tests.support.mcp_host import Host, report, text, whole_text

pytestmark = pytest.mark.usefixtures("warm_shim")
CUT = r"\[\.\.\. \d+ bytes left out; read_result with id (\w+) and offset (\d+) reads on \.\.\.\]\n"


def described(host):
    return {tool["name"]: tool for tool in host.tools()}


def read_on(read, name, offset):
    pages = []
    while offset is not None:
        header, page = read(name, int(offset)).split("\n", 1)
        pages.append(page)
        offset = (more := re.search(r"offset (\d+) continues", header)) and more[1]
    return "".join(pages)


def test_a_long_failure_is_one_short_block_with_the_news_first_and_can_be_paged(daemon):
    with Host(daemon) as host:
        command = "seq 300000; curl -sS http://blocked.test/; exit 1"
        result = host.call("run_shell", {"command": command})
        (block,) = result["content"]
        lines = block["text"].splitlines()
        assert (result["isError"], lines[0], lines[2]) == (True, "[exit code 1]", "1")
        assert lines[1].startswith("sandboxd: refused network blocked.test")
        assert lines[-4:-2] == ["300000", "[stderr]"]
        assert re.fullmatch(r"\[usage: [\d.]+ s, [\d.]+ s CPU.*\]", lines[-1])
        assert 20_000 < len(block["text"]) < 30_000

        def read(name, offset, **more):
            return text(host.call("read_result", {"id": name, "offset": offset, **more}))

        name, offset = re.search(CUT, block["text"]).groups()
        whole = "".join(f"{number}\n" for number in range(1, 300001))
        assert read_on(read, name, offset) == whole[int(offset) :]
        assert read(name, 0, search="150000").endswith(f"\n{whole.index('150000')}: 150000")
        assert "past the end" in read(name, 10**9)
        with Host(daemon) as other:
            assert "no result" in text(other.call("read_result", {"id": name}))
        success = text(host.call("run_python", {"code": "print('é' * 99999)"}))
        assert 20_000 < len(success.encode()) < 30_000
        listen = "import socket; socket.create_server(('', 3000))"
        assert 'publish = ["3000"]' in text(host.call("run_python", {"code": listen}))


@given(st.lists(st.text("aé😀\n", max_size=300), min_size=1, max_size=3), st.integers(1, 200))
def test_paging_loses_no_character(texts, budget):
    pages = Pages()
    fitted = pages.fit(texts, budget, budget)
    assert len(re.sub(f"\n?{CUT}", "", "".join(fitted)).encode()) <= budget + 3 * len(texts)
    for whole, shown in zip(texts, fitted, strict=True):
        if cut := re.search(CUT, shown):
            head = shown.encode()[: int(cut[2])].decode()
            assert head + read_on(pages.read, *cut.groups()) == whole
            assert whole.endswith(shown[cut.end() :])
        else:
            assert shown == whole


def test_a_client_that_may_call_one_command_can_page_its_results(daemon):
    daemon.configure("""
        tools.count.command = ["seq", "100000"]
        tools.wide.command = ["python3", "-c", "print('字' * 20000)"]
        clients.some.allow = ["count", "wide"]
        clients.none.allow = []
    """)
    with Host(daemon, "--client", "some") as host:
        assert list(described(host)) == ["count", "wide", "read_result"]
        assert re.search(CUT, whole_text(host.call("wide")))  # a page is counted in bytes
        name, _ = re.search(CUT, whole_text(host.call("count"))).groups()
        assert "\n5\n" in text(host.call("read_result", {"id": name}))
    with Host(daemon, "--client", "none") as host:
        assert host.tools() == []


def test_the_flags_choose_the_sandbox_and_the_description_tells_of_it(daemon):
    (notes := daemon.home / "notes").write_text("milk\n")
    command = {"command": f"cat {notes}; echo $WORD >made; pwd"}
    with Host(daemon) as host:
        plain = described(host)["run_shell"]
        assert "sees none of the user's files" in plain["description"]
        assert "milk" not in text(host.call("run_shell", command))
    flags = ["--profile", "project", "--read", notes, "--network", "a.test", "--env", "WORD=hi"]
    with Host(daemon, *flags) as host:
        tool = described(host)["run_python"]
        for fact in (f"directory: {daemon.project}.", f"Read-only: {notes}", "a.test", "30m"):
            assert fact in tool["description"]
        assert plain["annotations"]["readOnlyHint"] > tool["annotations"]["readOnlyHint"]
        assert text(host.call("run_shell", command)) == f"milk\n{daemon.project}\n"
    assert (daemon.project / "made").read_text() == "hi\n"
    with Host(daemon, "--profile", "projekt") as host:
        assert "did you mean 'project'" in described(host)["run_shell"]["description"]
        assert "did you mean 'project'" in text(host.call("run_shell", command))


@pytest.mark.parametrize("may_run", [False, True])
def test_choosing_a_profile_needs_a_client_that_may_run_commands(daemon, may_run):
    daemon.configure(f'clients.c = {{ allow = ["*"], run = {json.dumps(may_run)} }}')
    with Host(daemon, "--client", "c", "--profile", "project") as host:
        said = text(host.call("run_shell", {"command": "touch made"}))
    assert (daemon.project / "made").exists() == may_run == ("run = true" not in said)


def test_notes_are_in_the_structured_content_too_and_fit_its_schema(daemon):
    daemon.configure("""
        [tools.edit]
        command = ["sh", "-c", 'touch new; echo {{\\"n\\": 1}}']
        profile = "project-review"
        output_schema = { type = "object", properties.n = {}, additionalProperties = false }
    """)
    with Host(daemon) as host:
        result, schema = host.call("edit"), described(host)["edit"]["outputSchema"]
    jsonschema.validate(structured := result["structuredContent"], schema)
    assert f"changes show {report(result)['call_id']}" in structured["sandboxd_notes"][0]
    assert daemon.call("edit").structured_content == {"n": 1}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"n": {}}},
        {"additionalProperties": {"type": "integer"}},
        {"properties": {"n": {}}, "unevaluatedProperties": False},
        {"$ref": "#/$defs/a", "$defs": {"a": {"maxProperties": 1}}},
    ],
)
def test_no_listed_schema_refuses_the_notes(schema):
    listed = allowing_notes({"outputSchema": {"type": "object"} | schema})
    noted = with_notes({"structuredContent": {"n": 1}}, ["held"])["structuredContent"]
    assert list(noted) == ["sandboxd_notes", "n"]
    jsonschema.validate(noted, listed.get("outputSchema", {}))


def test_under_only_the_shim_has_the_servers_name_and_questions_name_it(daemon):
    daemon.configure(server("named") + '\n[clients.default]\nallow = ["*"]\nask = ["named_eval"]')
    with Host(daemon, "--only", "named", on_elicit=lambda _: {"action": "decline"}) as host:
        assert host.opening["serverInfo"]["name"] == "named"
        assert report(host.call("eval"))["outcome"] == "denied"
        assert "of the server named?" in host.questions[0]["params"]["message"]
