"""The words in which the scheduler says why it has no host for a server.

The server's owner reads them in its fault, so they name no host.
"""

_BECAUSE = "Refused because "
NO_ROOM = "no host has room"

STORE = f"{NO_ROOM} among those that share its disk store (store rule)"
MAINTENANCE = "each host with room is in maintenance (maintenance rule)"
HEAT = "each host with room is too hot (temperature rule)"
STORAGE = "each host with room has lost its storage (storage rule)"
HEARTBEAT = "the heartbeat of each host with room is overdue (heartbeat rule)"
STATE = "the state or margins of each host with room forbid its priority (state rule)"
DRAIN_STATE = "no Reliable host has room for it and suits its priority (state rule)"
ZONE = f"{NO_ROOM} in the availability zone of its volumes (zone rule)"
OVERRIDE = f"{NO_ROOM} among those that keep its own priority (override rule)"
UNKNOWN_ZONE = "the scheduler cannot read the zone of its volumes (zone rule)"
UNKNOWN_MOVE = "the scheduler cannot read the record of its move (store rule)"
ANTI_AFFINITY = "its anti-affinity group has claimed each host with room (group rule)"
GROUP_ROOM = f"{NO_ROOM} for its whole affinity group (group rule)"
GROUP_NEEDS = "no host suits every member of its affinity group (group rule)"
GROUP_HOST = "the host of its affinity group cannot take it (group rule)"
GROUP_BUSY = "other members of its affinity group are moving (group rule)"


def by_filter(name: str, *, zone: bool = False) -> str:
    if name == "ComputeFilter":
        start = by_placement(zone=zone, traits=False, checked=False)
        return f"{start} and is up and enabled ({name})"
    return f"{name} rejects each remaining host with room"


def by_placement(*, zone: bool, traits: bool, checked: bool) -> str:
    """Return the rule for a request that no filter has refused.

    Checked means that a host has failed Nova's checks before a migration.
    """
    clauses = {
        f"{NO_ROOM} for it": True,
        "is in its availability zone": zone,
        "has the traits that it needs": traits,
        "passes Nova's checks for a migration": checked,
    }
    return " and ".join(clause for clause, applies in clauses.items() if applies)


def sentence(rule: str) -> str:
    return f"{_BECAUSE}{rule}."


def rule_in(message: str) -> str | None:
    """Return the rule that a server's fault names, if it names one."""
    return message.partition(_BECAUSE)[2].removesuffix(".") or None
