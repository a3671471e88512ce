"""An operator's orders to park and to wake hosts, for the commands and for rolls.

Each function raises BadInput, Refused or Unreachable if it cannot do its work.
"""

from collections.abc import Sequence

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore, Trust
from nova_uniserver.cloud.marks.parking import ParkingOrder
from nova_uniserver.exception import NO_SUCH_HOST, BadInput, check_known
from nova_uniserver.status import controls
from nova_uniserver.status import hosts as fleet
from nova_uniserver.status.hosts import HostOverview


def park(api: ComputeApi, names: Sequence[str]) -> list[HostOverview]:
    """Name hosts as spares, and return them."""
    store = MarkStore(api)
    marks = store.read()
    hosts = _named(api, store, names)
    for host in hosts:
        if not (host.summary and host.summary.can_shut_down):
            raise BadInput(
                f"host {host.name} cannot shut itself down: it needs "
                "nova-uniserver-compute with [uniserver_power] shutdown_command"
            )
        if not marks.trust.get(host.name.lower(), Trust()).level:
            raise BadInput(
                f"host {host.name} has no fence device that has been seen to work"
            )
    order = ParkingOrder(round(clock.now(), 1), spare=True)
    store.write(*((ParkingOrder, each.name, order) for each in hosts))
    return hosts


def wake(
    api: ComputeApi, names: Sequence[str], seconds: float, *, keep_spares: bool = False
) -> list[HostOverview]:
    """Have hosts woken and kept on for this long, and return them."""
    controls.check_duration(seconds)
    store, now = MarkStore(api), round(clock.now(), 1)
    hosts, orders = _named(api, store, names), store.read().parking_orders
    for host in hosts:
        if host.parking and host.maintenance and not host.held_by_parking:
            raise BadInput(f"host {host.name} is in maintenance; end that first")
        if host.parking and host.paused_until:
            raise BadInput(f"host {host.name} or the fleet is paused; resume it first")
    spares = {name for name, order in orders.items() if order.spare and keep_spares}
    until = round(now + seconds, 1)
    store.write(
        *(
            (ParkingOrder, h.name, ParkingOrder(now, h.name in spares, until))
            for h in hosts
        )
    )
    return hosts


def _named(
    api: ComputeApi, store: MarkStore, names: Sequence[str]
) -> list[HostOverview]:
    if not api.is_newer_than_ocata():
        raise BadInput("hosts cannot be parked on Ocata")
    known = fleet.hosts(api, store.read())
    for name in names:
        check_known(name, known, NO_SUCH_HOST)
    return [known[name] for name in dict.fromkeys(names)]
