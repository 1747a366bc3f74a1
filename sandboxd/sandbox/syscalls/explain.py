"""`--explain`: names the machine files that a tool was refused."""

import os
import re

from sandboxd.base.report import DenialKind, Denials
from sandboxd.sandbox.hints.judge import Judge, Use
from sandboxd.sandbox.syscalls.file_syscalls import accesses
from sandboxd.sandbox.syscalls.seccomp import Attempt

# What programs try as they start, and do without.
NOISE = re.compile(
    r"/(sys|run/nscd|run/systemd|var/run/nscd|var/cache/fontconfig)(/|$)|/(var|usr)/tmp$"
    r"|/etc/(ld\.so\..*|locale.*|default/.*|host\.conf|gai\.conf|timezone|hostname|machine-id"
    r"|git(config|attributes)|bash\.bashrc|profile.*|inputrc|selinux.*|gnutls.*|gcrypt.*|perl.*"
    r"|ssl|pki.*|pip\.conf|xdg.*|npmrc|lsb-release|mtab|fstab)$"
    r"|.*/__pycache__(/|$)"
)


def observe(attempt: Attempt, judge: Judge, denials: Denials) -> None:
    for spelt, intent in accesses(attempt):
        path = os.path.normpath(spelt)
        use: Use = "look" if intent == "read" else intent
        # `mkdir -p` only passes through a directory that exists.
        if attempt.name.startswith("mkdir") and os.path.isdir(path):
            use = "look"
        wanted = path if use == "look" or os.path.exists(path) else os.path.dirname(path)
        is_noise = NOISE.match(path) or NOISE.match(os.path.realpath(wanted))
        if not is_noise and os.path.exists(wanted) and (hint := judge.path(path, use)):
            denials.add(DenialKind.FILE, path, hint)
