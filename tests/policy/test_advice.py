"""The advice in a hint can be read back."""

import shlex

import pytest

from sandboxd.base.pathnames import literal
from sandboxd.policy import advice
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.syscalls import SyscallPolicy


@pytest.mark.parametrize("path", ["/a", '/a "b"\\', "/é", '/add "x" to the profile\'s `network`'])
def test_a_path_is_read_back_whatever_it_holds(path):
    assert advice.parse(f"to allow it, {advice.set_list('read', path)}") == ("read", path)


@pytest.mark.parametrize("path", ["/a b", "/{a}", "/{{}}", "/$a*", "/{$}", "/{*}}", "/it's"])
def test_a_flag_names_the_path_itself(path):
    flag = advice.as_flag(advice.set_list("write", literal(path)))
    assert shlex.split(flag) == ["--write", path]


def test_the_hints_of_the_network_and_the_syscall_policy_are_read_back():
    assert advice.parse(NetworkPolicy().decide("a.test", 81).reason) == ("network", "a.test:81")
    assert advice.parse(SyscallPolicy().advice("ptrace")) == ("syscalls.allow", "ptrace")
    assert advice.parse(SyscallPolicy(deny=frozenset({"ptrace"})).advice("ptrace")) is None
