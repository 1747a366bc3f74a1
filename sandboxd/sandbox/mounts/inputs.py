"""Which machine files a caller may hand to a sandboxed function."""

import os
from collections.abc import Sequence

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.base.text import shorten
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive_paths import credential_stores, private_entry
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.protected import Protected
from sandboxd.sandbox.mounts.writable import Writable


def check_inputs(paths: Sequence[str], profile: Profile, protected: Protected) -> None:
    """A model chooses the paths, so a refusal tells nothing of what lies outside the roots."""
    real, host_fs, home = os.path.realpath, HostSnapshot(), protected.home
    writable = Writable(profile, protected, host_fs)
    roots = [
        r.path for r in map(host_fs.resolve, profile.inputs) if not writable.has_planted_link(r)
    ]
    private = list(map(real, (*credential_stores(home), *protected.hidden_unless_named)))
    if any(is_within(home, root) for root in roots):
        entries = filter(None, (private_entry(f"{home}/{n}", home) for n in host_fs.listing(home)))
        private += [entry for entry in map(real, entries) if not is_within(home, entry)]
    for path in paths:
        shown, around = shorten(path, 200), [root for root in roots if is_within(path, root)]
        if not around or "\0" in path or real(path) != path:
            allowed = ", ".join(profile.inputs) or "none is set"
            raise RequestError(f"{shown} is not within the profile's `inputs` ({allowed})")
        # Naming a credential in a grant unhides it, and here it is not the user who names it.
        for store in private:
            if is_within(path, store) and not any(is_within(root, store) for root in around):
                raise RequestError(f"{shown} is private: no input unless `inputs` names {store}")
        if not os.path.isfile(path):
            raise RequestError(f"the input file {shown} does not exist, or is not a plain file")
