"""The kernel allows a syscall that the tracer leaves unmarked, without asking the policy."""

import pytest

from sandboxd.sandbox.syscalls.seccomp import numbers
from tests.sandbox.conftest import Box


# Python cannot start without `openat`, and only some architectures have `open`.
@pytest.mark.parametrize("number", numbers(["open"]))
def test_a_denied_open_is_refused_also_if_it_only_reads(daemon, tmp_path, number):
    box, code = Box(daemon, tmp_path, backend="landlock"), f'say(call({number}, b"/usr", 0))'
    assert box.probe(code) == "ok"
    box.configure('syscalls.deny = ["open"]')
    assert box.probe(code) == "EPERM"
