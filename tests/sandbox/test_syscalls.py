"""The filter, against the table that it is made from."""

import platform
import subprocess

import pyseccomp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.policy import syscalls
from sandboxd.sandbox.syscalls import seccomp
from tests.sandbox.conftest import with_namespaces
from tests.support import need

pytestmark = pytest.mark.also_root


def numbers(groups):
    names = (name for group in groups.values() for name in group.split())
    found = {name: pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) for name in names}
    return {name: number for name, number in found.items() if number >= 0}


def test_every_refused_syscall_fails_and_is_named(process):
    refused = numbers(syscalls.REFUSED)
    assert {"mount", "unshare", "setns", "bpf", "ptrace", "keyctl", "userfaultfd"} <= set(refused)
    results = process.probe(f"say([call(n, -1, -1, -1, -1) for n in {list(refused.values())}])")
    assert set(results) == {"EPERM"}
    assert {denial.target for denial in process.last.report.denials} == set(refused)


@with_namespaces
def test_a_profile_allows_and_denies_syscalls(box):
    code = """
        import subprocess
        write("/tmp/a")
        traced = libc.ptrace(0x4206, subprocess.Popen(["sleep", "9"]).pid, 0, 0) == 0
        say([traced, attempt(os.fchmod, os.open("/tmp/a", 0), 0o600)])
    """
    assert box.probe(code) == [False, "ok"]
    (denial,) = box.last.report.denials
    assert (denial.kind, denial.target) == ("syscall", "ptrace")
    assert 'syscalls.allow = ["ptrace"]' in denial.hint
    box.configure('syscalls = { allow = ["ptrace"], deny = ["fchmod"] }')
    assert box.probe(code) == [True, "EPERM"]


def test_clone3_io_uring_and_unknown_syscalls_seem_absent(box):
    absent = [*numbers(syscalls.ABSENT).values(), 1000]
    assert set(box.probe(f"say([call(n, 0, 0) for n in {absent}])")) == {"ENOSYS"}


def test_no_namespace_can_be_made_even_where_the_syscall_is_allowed(process):
    clone = numbers({"": "clone"})["clone"]
    code = f"""
        cloned = call({clone}, 0x10000011, 0, 0, 0, 0)
        say([cloned, libc.unshare(0x10000000), libc.unshare(0x400)])  # NEWUSER, FILES
    """
    assert process.probe(code) == ["EPERM", -1, -1]
    process.configure('syscalls.allow = ["unshare", "clone"]')
    assert process.probe(code) == ["ENOSPC", -1, 0]


def test_socket_families_are_allowed_by_list(box):
    assert (
        box.probe("""
        kinds = [(1, 1, 0), (2, 1, 0), (2, 2, 0), (16, 3, 0), (40, 1, 0), (38, 5, 0), (17, 3, 0),
                 (16, 3, 9), (2, 1, 132)]
        say([attempt(socket.socket, *kind) for kind in kinds])
    """)
        == ["ok"] * 4 + ["EAFNOSUPPORT"] * 5
    )


if platform.machine() == "x86_64":

    def test_a_foreign_abi_ends_the_process(box):
        source = box.files({"abi.c": 'int main() { asm("int $0x80" :: "a"(20)); return 0; }'})
        subprocess.run([need("gcc"), "-static", "-o", "abi", "abi.c"], cwd=source, check=True)
        box.configure(read=[source])
        x32 = "python3 -c 'import ctypes; ctypes.CDLL(None).syscall(0x40000027)'"
        result = box.sh(f"{source}/abi; echo $?; {x32}; echo $?")
        outside = subprocess.run([source / "abi"]).returncode
        # A kernel without 32-bit support faults the first before the filter sees it.
        assert result.stdout.split() == [b"159" if outside == 0 else b"139", b"159"]


def test_refusals_hold_where_the_host_has_taken_the_listener(own_daemon):
    """As under WSL2: the daemon is started under a filter that already has one."""
    policy = syscalls.SyscallPolicy(allow=syscalls.SYSCALL_NAMES)
    program = seccomp.compile_filter(policy)
    starter = (
        "import ctypes, struct, sys, pyseccomp\n"
        "libc, one, zero = ctypes.CDLL(None), ctypes.c_long(1), ctypes.c_long(0)\n"
        "assert libc.prctl(38, one, zero, zero, zero) == 0  # no_new_privs\n"
        f"code = ctypes.create_string_buffer({program!r})\n"
        f"program = struct.pack('HP', {len(program) // 8}, ctypes.addressof(code))\n"
        "number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, 'seccomp')\n"
        "assert libc.syscall(number, 1, 8, program) > 0  # with a listener\n"
        "import subprocess\n"
        "run = ['sandboxd', 'run', '--', 'sh', '-c', 'echo ran; unshare --user true']\n"
        "code = subprocess.run(run).returncode\n"
        "subprocess.run(['sandboxd', 'run', '--write', '/var/tmp', 'echo', 'wrote'])\n"
        "subprocess.run(['sandboxd', 'stop'], stdout=2)\n"
        "sys.exit(code)"
    )
    done = subprocess.run(["python", "-c", starter], env=own_daemon.env, capture_output=True)
    assert (done.stdout, done.returncode) == (b"ran\n", 1), done.stderr
    assert b"Function not implemented" in done.stderr
    assert b"needs a seccomp listener" in done.stderr


@given(st.integers(0, 2**64 - 1) | st.sampled_from([0x5412, 0x541C, 0x5413, 1 << 40 | 0x5412]))
def test_an_ioctl_is_judged_by_its_low_32_bits(request_code):
    rules = [rule for rule in syscalls.SyscallPolicy().rules() if rule.name == "ioctl"]
    allowed = any(all(request_code & mask == to for _, mask, to in r.matches) for r in rules)
    assert allowed == (request_code & 0xFFFFFFFF not in (0x5412, 0x541C))


def test_a_sandbox_needs_only_the_syscalls_that_cannot_be_denied(process):
    source = process.files({"exit.c": "void _start() { __builtin_trap(); }"})
    subprocess.run([need("gcc"), "-static", "-nostdlib", "exit.c"], cwd=source, check=True)
    denied = sorted(syscalls.SYSCALL_NAMES - syscalls.ESSENTIAL)
    process.configure(f"syscalls.deny = {denied}")
    report = process.daemon.run([source / "a.out"]).report
    assert not report.denials
    assert report.exit_code > 128


def test_no_syscall_is_in_two_groups():
    groups = [*syscalls.ALLOWED.values(), *syscalls.REFUSED.values(), *syscalls.ABSENT.values()]
    names = " ".join(groups).split()
    assert len(names) == len(set(names))
