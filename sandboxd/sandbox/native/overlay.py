"""`overlay` grants: the machine's tree at the bottom, pending change sets above, a draft on top."""

import os

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.changes.store import ChangeStore, UpperLayers
from sandboxd.launcher.spec import LAYERS, LaunchSpec
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts.plan import MountPlan
from sandboxd.sandbox.mounts.table import Entry
from sandboxd.sandbox.native import launch_spec


class Overlays:
    def __init__(self, mount_plan: MountPlan, profile: Profile, store: ChangeStore) -> None:
        """Raises RequestError for a tree that cannot be overlaid."""
        self._store, self._limit = store, profile.limits.scratch
        entries = mount_plan.table.outermost_first()
        self._layers: dict[str, list[str]] = {
            e.target: [] for e in entries if e.access == "overlay"
        }
        for pending in map(store.load, profile.pending):
            for number, tree in enumerate(pending.trees):
                self._layers.get(tree, []).insert(0, f"{pending.call_id}/{number}")
        for tree, layers in self._layers.items():
            if inner := [place for place, _ in mount_plan.host_fs.submounts(tree) if place != tree]:
                raise RequestError(
                    f"cannot overlay {tree}: {inner[0]} is mounted beneath it; "
                    "grant directories that have no mounts beneath them"
                )
            if layers and is_within(os.path.realpath(store.directory), tree):
                raise RequestError(
                    f"cannot show pending changes in {tree}, which holds sandboxd's own state; "
                    "apply or discard them, or grant a narrower directory"
                )

    def draft(self) -> UpperLayers:
        return self._store.create_layers(list(self._layers), self._limit)

    def added_to(self, launch: LaunchSpec, draft: UpperLayers) -> LaunchSpec:
        source = os.path.realpath(self._store.directory)
        store = Entry(LAYERS, "write", "kept by sandboxd", os.stat(source), source, as_owner=True)
        binds = [launch_spec.bind(store, launch["user"])]
        for bind in launch["binds"]:
            if bind["target"] in self._layers:
                bind = bind | {"overlay": self._options(bind["target"], draft)}
            elif bind["origin"] == "blank" and any(
                is_within(bind["target"], t) for t in self._layers
            ):
                bind = bind | {"identity": None}  # an overlay has device numbers of its own
            binds.append(bind)
        return launch | {"binds": binds, "directories": [LAYERS, *launch["directories"]]}

    def _options(self, tree: str, draft: UpperLayers) -> str:
        top = draft.directory.relative_to(self._store.directory) / str(draft.trees.index(tree))
        pending = "".join(f".{LAYERS}/{layer}:" for layer in self._layers[tree])
        # Without `volatile`, unmounting would sync the whole file system.
        upper = f"upperdir=.{LAYERS}/{top},workdir=.{LAYERS}/{top}.work"
        return f"userxattr,volatile,{upper},lowerdir={pending}"
