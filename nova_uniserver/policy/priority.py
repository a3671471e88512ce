"""A server's priority and exemption, which its flavor, its project or an admin sets."""

import dataclasses
import re
from collections.abc import Mapping

EXTRA_SPEC = "uniserver:priority"
LOWEST, HIGHEST = 0, 3
#: What an admin has set for one server. These are in its own copy of its flavor.
OWN_PRIORITY, OWN_EXEMPT = "uniserver:server_priority", "uniserver:server_exempt"
#: Records each change of those among the server's actions.
OVERRIDE_ACTION = "uniserver_override"

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class PrioritySettings:
    high_threshold: int
    default: int
    by_flavor: Mapping[str, int]
    exempt_flavors: frozenset[str]
    #: As project_id() returns them.
    exempt_projects: frozenset[str]


@dataclasses.dataclass(frozen=True, slots=True)
class Rank:
    priority: int
    high: bool
    #: False if the priority is only the default. Such a server is never given up.
    marked: bool = True
    #: Never moved, evicted or evacuated by us.
    exempt: bool = False


def rank(
    flavor: str,
    extra_specs: Mapping[str, str],
    project: str,
    settings: PrioritySettings,
) -> Rank:
    mark = parse(extra_specs.get(OWN_PRIORITY, ""))
    if mark is None:
        mark = parse(extra_specs.get(EXTRA_SPEC, ""))
    if mark is None:
        mark = settings.by_flavor.get(flavor)
    priority = settings.default if mark is None else mark
    projects = settings.exempt_projects
    return Rank(
        priority,
        high=priority >= settings.high_threshold,
        marked=mark is not None,
        exempt=extra_specs.get(OWN_EXEMPT) == "true"
        or flavor in settings.exempt_flavors
        or (bool(projects) and project_id(project or "") in projects),
    )


def overrides(extra_specs: Mapping[str, str]) -> dict[str, str]:
    """Return the extra specs that an admin has set for this one server."""
    return {k: extra_specs[k] for k in (OWN_PRIORITY, OWN_EXEMPT) if k in extra_specs}


def with_overrides(
    extra_specs: Mapping[str, str], wanted: Mapping[str, str | None]
) -> dict[str, str]:
    """Return the extra specs with no other overrides than these. None is unset."""
    own = overrides(extra_specs)
    flavors = {k: v for k, v in extra_specs.items() if k not in own}
    return flavors | {k: v for k, v in wanted.items() if v is not None}


def project_id(text: str) -> str:
    """Return the ID, and if it is a UUID, in Keystone's form: plain and lower case."""
    return text.replace("-", "").lower() if _UUID.fullmatch(text) else text


def parse(text: str) -> int | None:
    """Return the priority in an extra spec's value, or None if it holds none.

    Nova validates extra specs only from microversion 2.86, so expect anything.
    """
    try:
        priority = int(text)
    except ValueError:
        return None
    return priority if LOWEST <= priority <= HIGHEST else None
