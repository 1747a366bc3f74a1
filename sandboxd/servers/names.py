"""The names that hosts see, and which server a resource's address belongs to."""

import glob
import hashlib
import re
from fnmatch import fnmatchcase
from functools import lru_cache

from sandboxd.config.sections.tools import MAX_NAME
from sandboxd.servers.listing import LIST_RESOURCES, LIST_TEMPLATES, Listing

_HASH_LENGTH = 6


@lru_cache(maxsize=4096)
def qualify(prefix: str, name: str) -> str:
    """A name that starts with the prefix already, as `git_commit` may, doesn't get it twice."""
    if not prefix:
        return name
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    whole = plain if plain.startswith(prefix) else prefix + plain
    if len(whole) <= MAX_NAME:
        return whole
    mark = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:_HASH_LENGTH]
    return f"{whole[: MAX_NAME - _HASH_LENGTH - 1]}_{mark}"


def claim_to(uri: str, listing: Listing) -> int:
    """How surely the address is this server's; 0 if it has no resources.

    A tool's result may link to a resource that is in no list, hence the weaker claims.
    """
    if LIST_RESOURCES not in listing.lists:
        return 0
    resources, templates = listing.lists[LIST_RESOURCES], listing.lists[LIST_TEMPLATES]
    if uri in resources or uri in templates:
        return 4
    if any(fnmatchcase(uri, _pattern(template)) for template in templates):
        return 3
    scheme = uri.partition(":")[0] + ":"
    return 2 if any(known.startswith(scheme) for known in (*resources, *templates)) else 1


def _pattern(template: str) -> str:
    return "*".join(map(glob.escape, re.split(r"\{[^{}]*\}", template[:1024])))
