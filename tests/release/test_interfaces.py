"""A program that follows an earlier release's docs keeps working."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.json_format import MessageToDict

from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import parse
from sandboxd.config.document import Document
from tests.release.releases import lost, output
from tests.support import ROOT
from tests.support.daemon import Daemon

HERE = Path(__file__).parent
# Each was changed on purpose, and CHANGELOG.md gives the step to take.
ANNOUNCED = {
    ".keys.trust.keys.combination.default was 'flag', and is 'ask_per_host'",
    ".keys.servers.additionalProperties.keys.preload.default was False, and is None",
    ".commands.image.commands.build.arguments.0.choices.init is gone",
}


def newly_required(old, new, path=""):
    """What `new` adds that an old caller would have to give."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return []
    added = [key for key in new.keys() - old.keys() if isinstance(new[key], dict)]
    found = [f"{path}.{key}" for key in added if new[key].get("required") is True]
    for key in old.keys() & new.keys():
        found += newly_required(old[key], new[key], f"{path}.{key}")
    return found


def test_the_comparisons_see_a_break_and_allow_an_addition():
    old = {"a": {"b": [1]}}
    assert lost(old, {"a": {"b": [1], "c": 2}}) == []
    assert lost(old, {"a": {}}) == [".a.b is gone"]
    assert lost(old, {"a": {"b": [2]}}) == [".a.b[0] was 1, and is 2"]
    assert lost(old, {"a": {"b": []}}) == [".a.b was [1], and is []"]
    added = {"a": {"c": {"required": True}, "d": {"required": False}}}
    assert newly_required(old, added) == [".a.c"]


def protos(root, out):
    """Every message, field, enum value and method, by name."""

    def by_name(value):
        if isinstance(value, list) and all(isinstance(v, dict) and "name" in v for v in value):
            return {item["name"]: by_name(item) for item in value}
        if not isinstance(value, dict):
            return value
        for field in value.get("field", ()):
            # The name of its oneof, since the number moves when one is added.
            index = field.pop("oneofIndex", None)
            field["oneof"] = None if index is None else value["oneofDecl"][index]["name"]
        for method in value.get("method", ()):
            method["streams"] = [method.get(f"{end}Streaming") for end in ("client", "server")]
        return {key: by_name(item) for key, item in value.items() if key != "dependency"}

    files = sorted(root.glob("protos/**/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}/protos", f"-o{out}"]
    subprocess.run([*protoc, *files], check=True)
    return by_name(MessageToDict(FileDescriptorSet.FromString(out.read_bytes()))["file"])


def test_the_protos_only_grew(release, tmp_path):
    old = protos(release.root, tmp_path / "old")
    assert "CallTool" in old["sandboxd/v1/sandboxd.proto"]["service"]["SandboxService"]["method"]
    assert lost(old, protos(ROOT, tmp_path / "new")) == []


@pytest.fixture(scope="module")
def described(release):
    """By the release, and by us."""
    commands = ([python, "-I", HERE / "describe.py"] for python in (release.python, sys.executable))
    return [json.loads(subprocess.check_output(command)) for command in commands]


def test_the_commands_and_their_options_only_grew(described):
    old, new = (one["cli"] for one in described)
    assert "--allow-executed" in old["commands"]["changes"]["commands"]["apply"]["options"]
    changed = {
        one for one in lost(old, new) if not one.endswith(".required was True, and is False")
    }
    assert (changed - ANNOUNCED, newly_required(old, new)) == (set(), [])


def test_the_python_api_and_the_reports_fields_only_grew(described):
    old, new = (one["python"] for one in described)
    assert "stdin" in old["Client"]["members"]["run"]["parameters"]
    assert "peak_memory_bytes" in old["Usage"]["members"]
    assert (lost(old, new), newly_required(old, new)) == ([], [])


def config_keys(path):
    """Every key of a JSON Schema, with the types and values that it takes and its default."""
    schema = json.loads(path.read_text())

    def alternatives(node):
        if "$ref" in node:
            return alternatives(schema["$defs"][node["$ref"].rpartition("/")[2]])
        choices = node.get("anyOf") or node.get("oneOf")
        return [one for choice in choices for one in alternatives(choice)] if choices else [node]

    def describe(node, required=False):
        facts = {"required": required, "default": node.get("default"), "takes": {}, "keys": {}}
        for one in alternatives(node):
            facts["takes"] |= dict.fromkeys(map(str, one.get("enum", [one.get("type")])))
            for key, inner in one.get("properties", {}).items():
                facts["keys"][key] = describe(inner, key in one.get("required", ()))
            for kind in ("items", "additionalProperties"):
                if isinstance(one.get(kind), dict):
                    facts[kind] = describe(one[kind])
        return facts

    return describe(schema)


@pytest.mark.parametrize(("name", "a_key"), [("sandboxd", "profiles"), ("ceiling", "grants")])
def test_the_config_keys_only_grew(release, name, a_key):
    old, new = (config_keys(root / f"docs/{name}.schema.json") for root in (release.root, ROOT))
    assert a_key in old["keys"]
    assert (set(lost(old, new)) - ANNOUNCED, newly_required(old, new)) == (set(), [])


def test_the_configs_in_its_docs_load(release):
    pages = [release.root / "README.md", *release.root.glob("docs/*.md")]
    examples = [
        (page.name, example)
        for page in pages
        for example in re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    assert len(examples) > 20
    assumed = "[profiles.read_project]\n[profiles.write_project]\n"  # by one of them
    for page, example in examples:
        if page == "ceiling.md":
            Ceiling(Document(example, page), "/home/user", os.path.realpath)
        else:
            parse(example + assumed, page)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return shutil.copy(HERE / "program.py", tmp_path_factory.mktemp("program"))


@pytest.fixture(scope="module")
def seen_then(release, program):
    with Daemon() as daemon:
        release.cli(daemon, "tools")  # starts its daemon
        seen = json.loads(output([release.python, program], daemon))
    assert (seen["stdout"], seen["function"]) == ("a\nb\n", 42)
    return seen


@pytest.mark.parametrize("client", ["upgraded", "not upgraded"])
def test_a_program_sees_what_it_saw(release, program, seen_then, daemon, client):
    python = sys.executable if client == "upgraded" else release.python
    assert lost(seen_then, json.loads(output([python, program], daemon))) == []
