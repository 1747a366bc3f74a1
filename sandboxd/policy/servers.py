"""The `[servers.NAME]` section: an unmodified stdio MCP server."""

from collections.abc import Iterator

from pydantic import Field

from sandboxd.policy.governed import Governed
from sandboxd.policy.settings import Key, Text

ServerName = str


class ServerSettings(Governed):
    command: list[Text] = Field(description="The program and its arguments.")
    profile: str = Field(default="default", description="The profile that the server runs under.")

    def profile_references(self) -> Iterator[tuple[Key, str]]:
        """Each profile that is named here, with the key that names it."""
        yield ("profile",), self.profile
