"""Guesses which hostnames collect usage data, so that refusing them raises no question or alarm."""

import re

HINT = "it looks like telemetry, which a call does not depend on"

_WORDS = re.compile(
    r"telemetry|analytics|posthog|sentry|mixpanel|amplitude|statsig|bugsnag|scarf|rudderstack"
    r"|datadoghq|applicationinsights|segment(?=\.(?:io|com)$)"
)


def is_likely(hostname: str, server: str) -> bool:
    """Not for a server that is named after the service."""
    found = _WORDS.search(hostname)
    return bool(found and found[0][:6] not in server.lower())
