"""Syscall numbers for each supported architecture, against libseccomp's tables."""

import pyseccomp
import pytest

from sandboxd.launcher import linux
from sandboxd.policy import syscalls

ARCHITECTURES = {"x86_64": pyseccomp.Arch.X86_64, "aarch64": pyseccomp.Arch.AARCH64}


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_the_launchers_numbers_are_the_kernels(machine):
    assert linux.SYSCALLS[machine].keys() == linux.SYSCALLS["x86_64"].keys()
    numbers = linux._NUMBERS | linux.SYSCALLS[machine]
    architecture = ARCHITECTURES[machine]
    assert numbers == {name: pyseccomp.resolve_syscall(architecture, name) for name in numbers}


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_what_a_sandbox_needs_to_start_exists(machine):
    architecture = ARCHITECTURES[machine]
    assert all(pyseccomp.resolve_syscall(architecture, name) >= 0 for name in syscalls.ESSENTIAL)
