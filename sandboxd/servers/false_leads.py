"""Tells a refused connection that may explain a server's result from one that does not."""

import re
from collections.abc import Collection, Iterable

from sandboxd.base.json_values import strings_in
from sandboxd.base.report import Denial, DenialKind
from sandboxd.call.result import Result
from sandboxd.policy import telemetry

_ABOUT_NETWORK = re.compile(
    r"ENOTFOUND|EAI_AGAIN|ECONN|ETIMEDOUT|getaddrinfo|fetch|network|connect|resol(ve|ution)|socket"
    r"|name or service|time(d )?out|unreachable|\bdns\b|\bssl\b|\btls\b|\bhttp|\b40[13]\b|urlopen",
    re.IGNORECASE,
)
_UPDATE_CHECK = re.compile(r"(registry|pypi|updates?|versions?)[.-]")
_NOT_NETWORK = re.compile(
    r"no such (file|table|column)|not exist|ENOENT|syntax error|invalid arg", re.I
)
# A server's success is text of any kind, of which only a first line that complains counts.
_COMPLAINS = re.compile(r"\W{0,8}(\w*error|failed|could ?n[o']t|cannot|unable)\b", re.IGNORECASE)


def said(result: Result) -> list[str]:
    return strings_in([(result.body or {}).get("content"), result.error])


def complaint(result: Result) -> str | None:
    """The text of a result that is not marked as an error, and reads as one."""
    match (result.body or {}).get("content"):
        case [{"text": str(text)}] if len(text) < 2000 and _COMPLAINS.match(text):
            return text
    return None


def unrelated(
    result: Result, incidental: Collection[Denial], denials: Iterable[Denial]
) -> set[Denial]:
    """`incidental` are those that the call did not wait for, such as the ones from its start."""
    text = "\n".join(one[:4096] for one in said(result)[:16])
    is_about_network = bool(_ABOUT_NETWORK.search(text))
    # What the call itself tried again has a newer outcome.
    tried = {str(one["host"]) for one in result.hosts}
    tried |= {_hostname(one) for one in result.denials if one not in incidental}
    found = {
        one for one in incidental if one.kind is DenialKind.NETWORK and _hostname(one) in tried
    }
    for denial in denials:
        hostname = _hostname(denial)
        if denial.kind is not DenialKind.NETWORK or hostname in text:
            continue
        in_passing = (
            denial in incidental or _UPDATE_CHECK.match(hostname) or _NOT_NETWORK.search(text)
        )
        is_telemetry = telemetry.HINT in denial.hint
        if is_telemetry or (
            not is_about_network and (in_passing or telemetry.is_likely(hostname, ""))
        ):
            found.add(denial)
    return found


def _hostname(denial: Denial) -> str:
    return denial.target.rpartition(":")[0] or denial.target
