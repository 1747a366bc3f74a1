"""The system files, devices and variables that every sandbox gets."""

import os
import pwd
from contextlib import suppress
from fnmatch import fnmatch

from sandboxd.launcher import DNS_ADDRESS, HOSTNAME
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts import grants
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.table import Entry, MountTable

SCRATCH, CACHE = "/scratch", "/cache"
SCRATCH_SPACES = (SCRATCH, "/tmp", "/dev/shm")

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
_FACTS = ("/sys/devices/system/cpu",)
# These describe installed software, and hold no secret.
_ETC = (
    *("alternatives", "ld.so.cache", "localtime", "os-release", "debian_version", "terminfo"),
    *("protocols", "services", "mime.types", "fonts", "ca-certificates", "crypto-policies"),
    *("java", "java-*", "maven", "python3", "python3.*", "matplotlibrc", "R", "chromium.d"),
)
_TRUST = (
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf"),
    *("pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}


def add_system(table: MountTable, host_fs: HostSnapshot) -> None:
    etc = [name for name in host_fs.listing("/etc") if any(fnmatch(name, p) for p in _ETC)]
    for path in (*SYSTEM, *_FACTS, *(f"/etc/{name}" for name in (*etc, *_TRUST))):
        grants.show(table, host_fs.resolve(path), "part of the system")
    for path in (f"/dev/{name}" for name in _DEVICES):
        if info := host_fs.lstat(path):
            table.add(Entry(path, "device", "a harmless device", info, path))
    table.links |= _DEVICE_LINKS


def user_name() -> str:
    with suppress(KeyError):
        if os.geteuid():
            return pwd.getpwuid(os.geteuid()).pw_name
    return "sandbox"


def _full_name(profile: Profile) -> str:
    """git takes it from passwd when `user.name` is not set."""
    with suppress(KeyError):
        if profile.git_identity:
            return pwd.getpwuid(os.geteuid()).pw_gecos.partition(",")[0]
    return ""


def files(profile: Profile, uid: int, gid: int, home: str = SCRATCH) -> dict[str, bytes]:
    """In place of the machine's, which tell of its users and its network."""
    name, own_home = user_name(), dict(profile.env).get("HOME", home)
    if not own_home.startswith("/") or {":", "\n"} & set(own_home):  # passwd cannot spell it
        own_home = SCRATCH
    texts = {
        "/etc/passwd": f"root:x:0:0::{'/' if uid else own_home}:/bin/sh\n"
        f"{name}:x:{uid}:{gid}:{_full_name(profile)}:{own_home}:/bin/sh\n"
        "nobody:x:65534:65534::/:/bin/false\n",
        "/etc/group": f"root:x:0:\n{name}:x:{gid}:\nnogroup:x:65534:\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
        "/etc/resolv.conf": f"nameserver {DNS_ADDRESS}\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }
    return {path: os.fsencode(text) for path, text in texts.items()}


def environment() -> dict[str, str]:
    """Without the profile's own variables, which go on top of everything."""
    variables = {"HOME": SCRATCH, "LANG": "C.UTF-8", "USER": user_name(), "LOGNAME": user_name()}
    # npm would look for a newer npm on every run, and the refusal would invite a needless grant.
    variables["npm_config_update_notifier"] = "false"
    return variables
