"""A profile's `limits` table."""

from typing import Annotated

from pydantic import Field

from sandboxd.config.sections.fields import WHOLE, Settings
from sandboxd.parsing.units import Duration, Size, at_least


class LimitSettings(Settings):
    """A limit that is left out is inherited. The built-in `default` profile sets most."""

    time: Duration | None = Field(default=None, description="Wall time of one call.")
    cpu_time: Duration | None = Field(
        default=None, description="CPU time of all its processes together."
    )
    memory: Annotated[Size, at_least(1024**2)] | None = Field(
        default=None, description="Memory of all its processes together."
    )
    processes: Annotated[int, Field(ge=1, le=4_000_000), WHOLE] | None = Field(
        default=None, description="How many processes and threads it may have at once."
    )
    scratch: Annotated[Size, at_least(4096)] | None = Field(
        default=None,
        description="Space for files in `/scratch` and `/tmp` and, apart from that, for writes "
        "held back by `overlay`.",
    )
    output: Size | None = Field(
        default=None,
        description="How much output a result holds. More is cut to its head and tail.",
    )
    net_sent: Size | None = Field(
        default=None, description="How much it may send over the network. Unlimited by default."
    )
