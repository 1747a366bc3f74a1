"""The `[clients.NAME]` and `[trust]` sections."""

from sandboxd.policy.settings import Settings

ClientName = str


class ClientSettings(Settings):
    pass


class TrustSettings(Settings):
    pass
