"""The keys that say how calls of a tool, or of a server's tools, are governed."""

from sandboxd.policy.settings import Settings


class Governed(Settings):
    pass
