"""`changes show` on files for which finding the shortest diff is slow."""

import json
import random
import re
import subprocess
import sys

import pytest

from tests.changes.test_overlay import tree  # noqa: F401

NUMBERS = [f"{number}\n" for number in range(60_000)]


def patched(old, diff):
    lines, result, at = old.splitlines(keepends=True), [], 0
    for line in diff.split("\n")[2:]:
        if start := re.match(r"@@ -(\d+)", line):
            result += lines[at : (at := max(int(start[1]) - 1, 0))]
        elif line[0] == "+":
            result.append(line[1:] + "\n")
        else:
            assert lines[at] == line[1:] + "\n"
            result += lines[at : at + 1] if line[0] == " " else []
            at += 1
    return "".join(result + lines[at:])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(
            NUMBERS, [f"x{n}" if i % 2 else n for i, n in enumerate(NUMBERS)], id="alternate"
        ),
        pytest.param(NUMBERS, NUMBERS[::-1], id="reversed"),
        pytest.param(["a\n"] * 60_000, ["a\n", "b\n"] * 30_000, id="equal"),
        pytest.param(
            *(random.Random(seed).choices(["a\n", "b\n"], k=400_000) for seed in (1, 2)),
            id="random",
            marks=pytest.mark.slow,
        ),
        pytest.param([], ["one\n"], id="empty"),
    ],
)
def test_a_large_diff_is_right_and_needs_little_cpu(process, tree, old, new):  # noqa: F811
    old, new = "".join(old), "".join(new)
    (tree / "a").write_text(old)
    (tree / "new").write_text(new)
    call_id = process.sh("cp new a").check().report.call_id
    limited = ["sh", "-c", 'ulimit -t 20 && exec "$@"', "sh"]
    shown = subprocess.run(
        [*limited, sys.executable, "-m", "sandboxd", "changes", "show", call_id, "--json"],
        env={"SANDBOXD_HOME": str(process.daemon.sandboxd_home)},
        capture_output=True,
        check=True,
    )
    (change,) = json.loads(shown.stdout)["changes"]
    assert patched(old, change["diff"]) == new
