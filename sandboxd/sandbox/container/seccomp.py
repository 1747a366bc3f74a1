"""The engine's seccomp profile, from the table that both back ends share."""

import json
from functools import lru_cache

from sandboxd.policy.syscalls import SyscallPolicy


@lru_cache(maxsize=64)
def engine_profile(allow: frozenset[str]) -> str:
    """It holds the runtime and PID 1 as well, so what a profile denies is left to the tool's filter.

    With no tracer, TRACE refuses a syscall. Unlike ERRNO it gives way to the tool's own filter,
    which refuses the same syscall and also tells the daemon its name.
    """
    rules = [
        {
            "names": [rule.name],
            "action": "SCMP_ACT_ALLOW",
            "args": [
                {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
                for index, mask, value in rule.matches
            ],
        }
        # PID 1 loads the tool's filter with a listener.
        for rule in SyscallPolicy(allow | {"seccomp"}).rules()
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_TRACE", "syscalls": rules})
