"""The engine's seccomp profile, from the table that all back ends share."""

import json
from functools import lru_cache

from sandboxd.launcher.linux import CLONE_NEWUSER
from sandboxd.policy.syscalls import Match, Rule, SyscallPolicy


@lru_cache(maxsize=64)
def engine_profile(allow: frozenset[str]) -> str:
    """It also holds the runtime and PID 1, so what a profile denies is left to the tool's filter.

    With no tracer, TRACE refuses a syscall. Unlike ERRNO it gives way to the tool's own filter,
    which refuses the same syscall and also tells the daemon its name.
    """
    # PID 1 loads the tool's filter with a listener.
    table = SyscallPolicy(allow | {"seccomp"}).rules()
    unsharing = allow & {"clone", "unshare"}
    rules = [_spell("ALLOW", rule) for rule in table if rule.name not in unsharing]
    # The process back end forbids user namespaces with a sysctl, which no engine can set. The
    # tool's filter lets these pass, so TRACE would leave them to a tool that may use ptrace.
    for name in sorted(unsharing):
        for action, flag in (("ALLOW", 0), ("ERRNO", CLONE_NEWUSER)):
            rules.append(_spell(action, Rule(name, (Match(0, CLONE_NEWUSER, flag),))))
    return json.dumps({"defaultAction": "SCMP_ACT_TRACE", "syscalls": rules})


def _spell(action: str, rule: Rule) -> dict[str, object]:
    return {
        "names": [rule.name],
        "action": f"SCMP_ACT_{action}",
        "args": [
            {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
            for index, mask, value in rule.matches
        ],
    }
