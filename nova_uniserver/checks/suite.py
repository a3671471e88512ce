"""Runs the checks that apply to a node."""

from collections.abc import Callable, Sequence
from pathlib import Path

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks import (
    ceph_users,
    credentials,
    fence_agents,
    hooks,
    launchers,
    margins,
    masakari,
    options,
    placement,
    priorities,
    room,
    scheduler_filter,
    service_token,
    sources,
    storage,
    timings,
)
from nova_uniserver.checks.node import COMPUTE, RECOVERY, SCHEDULER, Node, failure
from nova_uniserver.conf import nova
from nova_uniserver.exception import BadInput, Refused, Unreachable

Check = Callable[[Node], Result | None]

# A check that does not apply to the node returns None.
_CHECKS: dict[str, Check] = {
    "options": options.check,
    "launchers": launchers.check,
    "hooks": hooks.check,
    "filter": scheduler_filter.check,
    "sources": sources.check,
    "margins": margins.check,
    "credentials": credentials.check,
    "service token": service_token.check,
    "placement": placement.check,
    "storage": storage.check,
    "ceph users": ceph_users.check,
    "masakari": masakari.check,
    "fence agents": fence_agents.check,
    "timings": timings.check,
    "priorities": priorities.check,
    "room": room.check,
}


class Suite:
    def __init__(
        self,
        files: Sequence[str],
        roles: Sequence[str] | None,
        placement_config: Path | None,
    ) -> None:
        program = f"nova-{roles[0]}" if roles else "nova-compute"
        if not (files := nova.files(files, program)):
            raise BadInput("no nova.conf can be found and read; give --config-file")
        loaded = nova.register(conf.load(files, strict=False))
        self._node = Node(loaded, roles or _roles(loaded), placement_config)

    def results(self) -> list[tuple[str, Result]]:
        """oslo.upgradecheck would print them itself, and has no CSV or YAML."""
        found = ((name, self._run(check)) for name, check in _CHECKS.items())
        return [(name, result) for name, result in found if result]

    def _run(self, check: Check) -> Result | None:
        try:
            return check(self._node)
        except (BadInput, cfg.Error) as error:
            return failure(" ".join(str(error).split()), "Mend that in nova.conf")
        except (Refused, Unreachable) as error:
            return failure(f"Not checked: {error}", "Mend the credentials first")


def _roles(loaded: cfg.ConfigOpts) -> list[str]:
    signs = {
        COMPUTE: loaded.compute_driver,
        SCHEDULER: loaded.api_database.connection,
        RECOVERY: loaded.uniserver_fencing.devices_file,
    }
    return [role for role, sign in signs.items() if sign] or [RECOVERY]
