"""The `[daemon]` section."""

from typing import Annotated, Literal

from pydantic import Field

from sandboxd.config.sections.fields import WHOLE, Settings
from sandboxd.parsing.units import Duration, Retention, Size, at_least


class DaemonSettings(Settings):
    max_calls: Annotated[int, Field(ge=1, le=65536), WHOLE] = Field(
        default=256, description="How many calls run at once."
    )
    max_queue: Annotated[int, Field(ge=0, le=65536), WHOLE] = Field(
        default=256,
        description="How many more calls may wait for their turn. Any beyond are refused.",
    )
    parked: Annotated[int, Field(ge=0, le=256), WHOLE] = Field(
        default=2, description="How many sandboxes are kept ready for each recently used profile."
    )
    drain_time: Duration = Field(
        default=10.0, description="How long a stop waits for running calls before it kills them."
    )
    parked_servers: Annotated[int, Field(ge=0, le=1024), WHOLE] = Field(
        default=16, description="How many server instances are kept ready in all."
    )
    parked_memory: Size = Field(
        default=1024**3, description="How much memory parked server instances may hold together."
    )
    engine: Annotated[str, Field(pattern=r"^(unix://)?/[^\x00]+$")] | None = Field(
        default=None,
        description="The path of the Docker or Podman socket for the container back end. "
        "By default `DOCKER_HOST`, or else the first of the usual paths that exists.",
    )
    cgroups: Literal["auto", "required", "off"] = Field(
        default="auto",
        description="`auto` enforces limits with a cgroup where one can be made, and otherwise "
        "with rlimits and a watchdog. `required` refuses to run without a cgroup. "
        "`off` never makes one.",
    )
    max_landlock_abi: Annotated[int, Field(ge=2, le=1000), WHOLE] | None = Field(
        default=None,
        description="Use no Landlock feature newer than this ABI, as on an older kernel.",
    )
    changes_max_age: Retention = Field(
        default=7 * 86400.0,
        description="Change sets that were neither applied nor discarded are removed after this.",
    )
    audit_max_age: Retention = Field(
        default=90 * 86400.0, description="Audit records older than this are removed."
    )
    audit_max_size: Annotated[Size, at_least(1024**2)] = Field(
        default=1024**3,
        description="The oldest audit records are removed once the store is this large.",
    )
