"""Compares two profiles or two configs, for `profile diff`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from sandboxd.admin.tuning.settings_difference import between_settings
from sandboxd.config.config import Config
from sandboxd.config.toml_writer import toml_value
from sandboxd.policy.compare import HOME, PROJECT, as_written, excess
from sandboxd.policy.profile import Profile


@dataclass(frozen=True)
class Change:
    subject: str
    direction: Literal["wider", "narrower", "changed"]
    key: str
    what: str

    def __str__(self) -> str:
        key = f"{self.key} " if self.direction == "changed" else ""
        return f"{self.direction:9} {self.subject}: {key}{self.what}"


def symbolic(config: Config, name: str) -> Profile:
    return config.profile(name, home=HOME, project=PROJECT)


def between_profiles(subject: str, old: Profile, new: Profile, home: str = HOME) -> list[Change]:
    changes = [
        *(
            Change(subject, "wider", ".".join(e.key), f"now {e.what}")
            for e in excess(new, old, home)
        ),
        *(
            Change(subject, "narrower", ".".join(e.key), f"no longer {e.what}")
            for e in excess(old, new, home)
        ),
    ]
    for key in ("backend", "image", "workdir"):
        before, after = (toml_value(getattr(one, key) or "") for one in (old, new))
        if before != after:
            what = f"from {before} to {after}"
            if key == "backend" and "landlock" in (old.backend, new.backend):  # it confines less
                is_wider = new.backend == "landlock"
                changes.append(
                    Change(subject, "wider" if is_wider else "narrower", key, f"{key} {what}")
                )
            else:
                changes.append(Change(subject, "changed", key, what))
    for name in sorted({name for name, _ in set(old.env) ^ set(new.env)}):
        changes.append(Change(subject, "changed", "env", name))
    return [Change(c.subject, c.direction, c.key, as_written(c.what)) for c in changes]


def between_configs(old: Config, new: Config) -> Iterator[Change]:
    """Yields the changes. Anything new is compared with the old `default` profile."""
    before, after = _subjects(old), _subjects(new)
    said: set[tuple[str, str, str]] = set()
    for subject, profile in after.items():
        server = subject.partition(".tools.")[0]
        was = before.get(subject) or before.get(server) or before["profiles.default"]
        changes = between_profiles(subject, was, profile)
        # Report a profile's change once, not again for each tool that uses it.
        known = [one for one in changes if (profile.name, one.key, one.what) in said]
        yield from (one for one in changes if one not in known)
        if known and was.name != profile.name:
            moved = f"now runs under {profile.name!r}, in place of {was.name!r}"
            yield Change(subject, known[0].direction, "profile", moved)  # the wider come first
        if subject.startswith("profiles."):
            said |= {(profile.name, one.key, one.what) for one in changes}
    for subject, profile in before.items():
        if subject not in after:
            if successor := after.get(subject.partition(".tools.")[0]):
                yield from between_profiles(subject, profile, successor)
            else:
                yield Change(subject, "narrower", "", "is gone")
    for subject, direction, key, what in between_settings(old.settings, new.settings):
        yield Change(subject, direction, key, what if direction == "changed" else f"{key} {what}")


def _subjects(config: Config) -> dict[str, Profile]:
    """Each profile, and what each tool and server really runs under."""
    return {f"profiles.{name}": symbolic(config, name) for name in config.profile_names} | {
        key: config.profile(name, home=HOME, project=PROJECT, extra=settings.layer)
        for _, key, name, settings in config.profile_uses()
        if settings.enabled
    }
