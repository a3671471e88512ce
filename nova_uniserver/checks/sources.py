"""Can this host see its errors, and can the others?"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import COMPUTE, Node, failure, verdict, warning
from nova_uniserver.compute import admin_socket
from nova_uniserver.compute.health import state_file
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.names import some
from nova_uniserver.sources import reader

_REMEDY = (
    "Load the EDAC driver, let the service's user read each source, or change "
    "[uniserver_sources] enabled"
)


def check(node: Node) -> Result:
    whose = (
        "Each source" if COMPUTE in node.roles else "On each host a source for memory"
    )
    return verdict(_findings(node), f"{whose} works")


def _findings(node: Node) -> Iterator[Result]:
    if COMPUTE in node.roles:
        blind, causes = _sight(node)
        if blind:
            yield failure(f"This host is blind: {'; '.join(causes)}", _REMEDY)
        elif causes:
            yield warning("; ".join(causes), _REMEDY)
        if conf.injector.settings(node.options):
            yield warning(
                "The injector is on, so made-up errors count beside the real ones",
                "Turn [uniserver_injector] enabled off, unless this is a test",
            )
    if node.controls:
        hosts = node.hosts.values()
        if unseen := [each.name for each in hosts if each.usable and each.status.blind]:
            yield warning(f"Blind: {some(unseen)}", "Run nova-uniserver check there")


def _sight(node: Node) -> tuple[bool, list[str]]:
    """The service knows best, since it may have other rights than whoever asks."""
    options = node.options
    path = state_file.location(options.state_path, options.host)
    settings = conf.sources.settings(options)
    sources = reader.linux_sources(settings)
    with contextlib.suppress(BadInput):
        told = admin_socket.call(
            path.with_suffix(admin_socket.SUFFIX), {"command": "explain"}
        )
        return _causes(told["blind"], told.get("unwatched", {}), told["source_faults"])
    if not sources and conf.injector.settings(options):
        return False, []
    harvest = reader.Reader(sources, {}, rebooted=False, timeout=settings.timeout).read(
        0, wait_for_all=True
    )
    return _causes(harvest.blind, harvest.unwatched, harvest.faults)


def _causes(
    blind: bool, unwatched: Mapping[Component, str], faults: Sequence[str]
) -> tuple[bool, list[str]]:
    """Return whether the host is blind, and each cause once."""
    why = unwatched.get(Component.MEMORY, "")
    causes = [each for each in (why, *(f for f in faults if f not in why)) if each]
    return blind, causes or ["see the service's log"] * blind
