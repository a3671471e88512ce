"""Runs the checks that apply to a node."""

from collections.abc import Callable, Iterator, Sequence

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks import (
    blocklist_devices,
    ceph_users,
    credentials,
    hardware,
    masakari,
    options,
    recovery,
    services,
)
from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    verdict,
)
from nova_uniserver.conf import nova
from nova_uniserver.exception import BadInput, Refused, Unreachable

Check = Callable[[Node], Iterator[Result]]


def _name_controller_checks(node: Node) -> Iterator[Result]:
    if not node.controls:
        yield success(
            "Not checked here; run nova-uniserver check on a controller for "
            "credentials, drains, filter, masakari, fence agents, blocklist, "
            "priorities and room, and for the launchers, sources and storage of all "
            "hosts"
        )


# Each check yields its findings. One that does not apply to the node yields nothing.
_CHECKS: dict[str, Check] = {
    "options": options.check_options,
    "moved options": options.check_moved_options,
    "launchers": services.check_launchers,
    "hooks": services.check_hooks,
    "filter": services.check_filter,
    "sources": hardware.check_sources,
    "margins": hardware.check_margins,
    "credentials": credentials.check_login,
    "service token": credentials.check_service_token,
    "drains": recovery.check_drains,
    "storage": recovery.check_storage,
    "ceph users": ceph_users.check,
    "masakari": masakari.check,
    "fence agents": recovery.check_fence_agents,
    "blocklist": blocklist_devices.check,
    "timings": options.check_timings,
    "priorities": options.check_priorities,
    "room": recovery.check_room,
    "controller": _name_controller_checks,
}


def run(files: Sequence[str], roles: Sequence[str] | None) -> list[tuple[str, Result]]:
    """Return the name and the result of each check that applies to this node.

    oslo.upgradecheck's own runner would print them, and has no CSV or YAML.
    """
    program = f"nova-{roles[0]}" if roles else "nova-compute"
    if not (files := nova.files(files, program)):
        raise BadInput("no nova.conf can be found and read; give --config-file")
    loaded = nova.register(conf.load(files, strict=False))
    node = Node(loaded, roles)
    found = ((name, _run_one(check, node)) for name, check in _CHECKS.items())
    return [(name, result) for name, result in found if result]


def _run_one(check: Check, node: Node) -> Result | None:
    try:
        return verdict(check(node))
    except (BadInput, cfg.Error) as error:
        return failure(" ".join(str(error).split()), "Fix that in nova.conf")
    except (Refused, Unreachable) as error:
        return failure(f"Not checked: {error}", "Fix the credentials first")
