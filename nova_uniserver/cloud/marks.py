"""The marks that we keep in Nova and placement, where only an admin can write."""

from collections.abc import Mapping

from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.margins import Margins
from nova_uniserver.policy.placement import HostStatus

#: Later formats may add stats and traits, but never change what these mean.
FORMAT = 1

PREFIX = "CUSTOM_UNISERVER_"
STATE_TRAITS = {state: PREFIX + state.name for state in State}
EXTENDED = PREFIX + "EXTENDED"
BLIND = PREFIX + "BLIND"
DRY_RUN = PREFIX + "DRY_RUN"
#: The traits that a host writes itself. It leaves all others alone.
HOST_TRAITS = frozenset({*STATE_TRAITS.values(), EXTENDED, BLIND, DRY_RUN})


def traits(status: HostStatus) -> set[str]:
    flags = {
        STATE_TRAITS[status.state]: True,
        EXTENDED: status.margins is Margins.EXTENDED,
        BLIND: status.blind,
        DRY_RUN: status.dry_run,
    }
    return {trait for trait, applies in flags.items() if applies}


def stats(status: HostStatus) -> dict[str, str]:
    """The status as entries of the compute node's stats, which filters see."""
    return {
        "uniserver_format": str(FORMAT),
        "uniserver_state": status.state.value,
        "uniserver_margins": status.margins.value,
        "uniserver_blind": str(status.blind),
        "uniserver_dry_run": str(status.dry_run),
    }


def status(stats: Mapping[str, str] | None) -> HostStatus:
    """Read stats back. A value that we do not know never passes for health."""
    if not stats or "uniserver_state" not in stats:
        return HostStatus()
    states = {state.value: state for state in State}
    nominal = stats.get("uniserver_margins") == Margins.NOMINAL
    return HostStatus(
        states.get(stats["uniserver_state"], State.UNRELIABLE),
        Margins.NOMINAL if nominal else Margins.EXTENDED,
        blind=stats.get("uniserver_blind") != "False",
        dry_run=stats.get("uniserver_dry_run") == "True",
    )
