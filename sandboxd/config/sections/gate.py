"""The keys of a tool or a server that the gate reads: labels, masking and idempotency."""

from pydantic import Field

from sandboxd.config.sections.fields import Settings
from sandboxd.parsing.units import Duration


class Labels(Settings):
    """What is left out follows from the tool's annotations and its profile."""

    read_only: bool | None = Field(
        default=None, description="Whether it only reads. If so, its write grants become read-only."
    )
    destructive: bool | None = Field(default=None, description="Whether `@destructive` covers it.")
    private: bool | None = Field(default=None, description="Whether it reads private data.")
    untrusted: bool | None = Field(
        default=None, description="Whether it returns content that a stranger could have written."
    )
    sends: bool | None = Field(default=None, description="Whether it can send data out.")


class Idempotency(Settings):
    arguments: list[str] = Field(
        default=[], description="Calls that agree in these arguments are repeats of one call."
    )
    expires: Duration = Field(default=86400.0, description="How long a key and its result last.")


class GateSettings(Settings):
    labels: Labels = Field(
        default_factory=Labels, description="What the tool does, where its profile doesn't tell."
    )
    sensitive: list[str] = Field(
        default=[], description="Arguments whose values are never stored, nor shown for approval."
    )
    idempotency: Idempotency = Field(
        default_factory=Idempotency, description="How a repeated call is recognised."
    )

    def overridden_by(self, tool: "GateSettings | None") -> "GateSettings":
        """A server's keys with one tool's laid over them: tables merge and lists add."""
        if tool is None:
            return self
        return GateSettings(
            labels=self.labels.model_copy(update=tool.labels.model_dump(exclude_unset=True)),
            sensitive=[*self.sensitive, *tool.sensitive],
            idempotency=self.idempotency.model_copy(
                update=tool.idempotency.model_dump(exclude_unset=True)
            ),
        )
