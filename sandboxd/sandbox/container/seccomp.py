"""The engine's seccomp profile, from the table that both back ends share."""

import json
from functools import lru_cache

from sandboxd.launcher.linux import CLONE_NEWUSER
from sandboxd.policy.syscalls import Match, SyscallPolicy

# The process back end forbids user namespaces with a sysctl, which no engine can set.
_WHEN_ALLOWED = dict.fromkeys(("clone", "unshare"), (Match(0, CLONE_NEWUSER, 0),))


@lru_cache(maxsize=64)
def engine_profile(allow: frozenset[str]) -> str:
    """It also holds the runtime and PID 1, so what a profile denies is left to the tool's filter.

    With no tracer, TRACE refuses a syscall. Unlike ERRNO it gives way to the tool's own filter,
    which refuses the same syscall and also tells the daemon its name.
    """
    rules = [
        {
            "names": [name],
            "action": "SCMP_ACT_ALLOW",
            "args": [
                {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
                for index, mask, value in matches or _WHEN_ALLOWED.get(name, ())
            ],
        }
        # PID 1 loads the tool's filter with a listener.
        for name, matches in SyscallPolicy(allow | {"seccomp"}).rules()
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_TRACE", "syscalls": rules})
