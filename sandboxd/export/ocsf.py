"""Events as OCSF 1.3 API Activity, one JSON object a line."""

import fcntl
import json
import os
import stat
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sandboxd.audit.origin import machine, user
from sandboxd.export.events import REWRITTEN, Exported, Severity

OCSF_VERSION = "1.3.0"
_VERSION = version("sandboxd")
_CLASS, _READ, _OTHER = 6003, 2, 99
_SEVERITIES = {
    Severity.INFO: (1, "Informational"),
    Severity.WARN: (3, "Medium"),
    Severity.ERROR: (4, "High"),
    Severity.FATAL: (5, "Critical"),
}
_HOSTNAME, _ADDRESS = 1, 2  # an observable's type_id


def as_ocsf(one: Exported) -> dict[str, Any]:
    event, facts, attributes = one.event, one.facts, one.attributes
    activity = _READ if facts.get("read_only") or one.method == "resources/read" else _OTHER
    severity_id, severity = _SEVERITIES[one.severity]
    status = {None: (0, "Unknown"), "ok": (1, "Success")}.get(event.outcome, (2, "Failure"))
    hosts = [_endpoint(host) for host in one.hosts if host["port"]]
    observables = [
        {"name": f"dst_endpoint.{key}", "type_id": kind, "value": host[key]}
        for host in hosts
        for key, kind in (("hostname", _HOSTNAME), ("ip", _ADDRESS))
        if key in host
    ]
    service = {"name": facts.get("server", "sandboxd"), "version": facts.get("server_version")}
    found = {
        "class_uid": _CLASS,
        "class_name": "API Activity",
        "category_uid": 6,
        "category_name": "Application Activity",
        "activity_id": activity,
        "activity_name": "Read" if activity == _READ else one.method if event.tool else event.kind,
        "type_uid": _CLASS * 100 + activity,
        "time": event.time // 1000,
        "start_time": event.started and event.started // 1000,
        "duration": (event.time - event.started) // 1000
        if event.outcome and event.started
        else None,
        "severity_id": severity_id,
        "severity": severity,
        "status_id": status[0],
        "status": status[1],
        "status_code": event.outcome,
        "status_detail": attributes.get("sandboxd.reason"),
        "message": one.message,
        "metadata": {
            "version": OCSF_VERSION,
            "product": {"name": "sandboxd", "vendor_name": "sandboxd", "version": _VERSION},
            "uid": one.hash if event.kind != REWRITTEN else f"rewritten-{one.previous}",
            "sequence": one.sequence,
            "correlation_uid": event.call_id,
            "event_code": event.kind,
            "labels": one.findings,
        },
        "actor": {"user": {"name": user(), "uid": str(os.geteuid())}, "app_name": event.client},
        "src_endpoint": {"hostname": machine(), "name": machine()},
        "dst_endpoint": hosts[0] if hosts else None,
        "api": {
            "operation": one.name or event.kind,
            "service": service,
            "request": event.call_id and {"uid": event.call_id, "data": facts.get("arguments")},
        },
        "resources": [
            {"type": f"refused {denial['kind']}", "name": denial["target"]}
            for denial in one.report.get("denials", ())
        ],
        "observables": observables,
        "unmapped": {
            key.removeprefix("sandboxd.").replace(".", "_"): value
            for key, value in attributes.items()
            if key.startswith("sandboxd.")
        },
    }
    return _present(found)


class OcsfFile:
    """Opens the file for each batch, so that it can be rotated at any time."""

    def __init__(self, path: str) -> None:
        self._path = Path(os.path.expanduser(path.replace("{user}", user())))

    def send(self, batch: list[Exported]) -> None:
        if not batch:
            return
        text = "".join(json.dumps(as_ocsf(one), separators=(",", ":")) + "\n" for one in batch)
        self._path.parent.mkdir(0o750, parents=True, exist_ok=True)
        # The directory may be shared, so another user's link is not followed.
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(fd := os.open(self._path, flags, 0o640), "ab") as file:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(f"{self._path} is not a regular file")
            fcntl.flock(fd, fcntl.LOCK_EX)
            size = os.fstat(fd).st_size
            is_cut = size and os.pread(fd, 1, size - 1) != b"\n"  # by a kill or a full disk
            file.write((b"\n" if is_cut else b"") + text.encode())
            file.flush()
            os.fsync(fd)


def _endpoint(host: dict[str, Any]) -> dict[str, Any]:
    name = host["host"]
    if ":" in name or name.replace(".", "").isdigit():
        return {"ip": name, "port": host["port"]}
    return {"hostname": name, "name": name, "port": host["port"]}


def _present(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _present(value) if isinstance(value, dict) and key != "data" else value
        for key, value in table.items()
        if value not in (None, "", [])
    }
