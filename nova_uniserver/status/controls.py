"""What an admin can order, for the commands and the dashboard alike.

Each function raises BadInput, Refused or Unreachable if it cannot do its work.
"""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import codec, host_commands
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.host_commands import Changes, Command, Verb
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.cloud.marks.aggregate import FLEET, MarkStore, Order, Until
from nova_uniserver.cloud.server import Server
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.exception import NO_SUCH_HOST, BadInput, check_known
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.status.pauses import Pause, in_force

#: The most seconds for a pause or a drill.
LONGEST = 30 * 86400
# Nova's limit for a value in an aggregate's metadata, and what an author may take.
_MARK_LENGTH, _AUTHOR_LENGTH = 255, 64
_DRILLS = {
    State.UNRELIABLE: Verb.DRILL_UNRELIABLE,
    State.UNAVAILABLE: Verb.DRILL_UNAVAILABLE,
}


def services(api: ComputeApi, hosts: Iterable[str]) -> list[Service]:
    """Return the compute services of these hosts."""
    known = {each.host: each for each in api.services() if each.binary == COMPUTE}
    hosts = list(dict.fromkeys(hosts))
    for name in hosts:
        check_known(name, known, NO_SUCH_HOST)
    return [known[name] for name in hosts]


def pauses(api: ComputeApi) -> dict[str, Pause]:
    """Return the pauses that are in force, by host. The fleet's is under FLEET."""
    return {each.host: each for each in in_force(MarkStore(api).read())}


def pause(
    api: ComputeApi,
    hosts: Sequence[str],
    seconds: float,
    reason: str = "",
    author: str | None = None,
) -> None:
    """Pause these hosts, or the fleet if there are none. The author is the user."""
    check_duration(seconds)
    names = [each.host for each in services(api, hosts)]
    mark = Until(round(clock.now() + seconds, 1), reason.strip(), signed(api, author))
    check_fits(mark)
    MarkStore(api).write(*((Until, host, mark) for host in names or [FLEET]))


def signed(api: ComputeApi, author: str | None) -> str:
    """Return the author of a mark, which is by default the user, cut to fit."""
    author = api.user_name() if author is None else author
    while len(json.dumps(author)) > _AUTHOR_LENGTH:
        author = author[:-1]
    return author


def check_fits(mark: object) -> None:
    """Raise BadInput if the reason in a mark makes it too long for Nova."""
    if (excess := len(codec.encode(mark, format=FORMAT)) - _MARK_LENGTH) > 0:
        raise BadInput(
            f"the reason is too long by {excess} characters; one that is not ASCII "
            "counts as six"
        )


def resume(api: ComputeApi, hosts: Sequence[str]) -> None:
    """End the pauses of these hosts, or only the fleet's pause if there are none."""
    store = MarkStore(api)
    known = store.read().pauses
    # A host that has been removed since may still have a pause.
    services(api, [host for host in hosts if host not in known])
    if paused := [host for host in hosts or [FLEET] if host in known]:
        store.write(*((Until, host, None) for host in paused))


def recover(
    api: ComputeApi, hosts: Sequence[str], confirm_off: bool = False
) -> list[str]:
    """Have the recovery service fence and evacuate silent hosts, and return them."""
    store, found = MarkStore(api), services(api, hosts)
    marks = store.read()
    for each in found:
        if each.up:
            raise BadInput(f"{each.host} is still up in Nova's list of services")
        if marks.paused(each.host):
            paused = "the fleet" if marks.paused() else each.host
            raise BadInput(f"{paused} is paused; resume it first")
    store.write(*((Order, s.host, Order(s.stamp, confirm_off)) for s in found))
    return [each.host for each in found]


def explain(api: ComputeApi, host: str) -> dict[str, Any]:
    """Return all that the host's state rests on, from the host itself."""
    return _send(api, host, Command(Verb.EXPLAIN))


def reset(api: ComputeApi, host: str) -> dict[str, Any]:
    """Have a repaired host forget its errors. Return what explain() then would."""
    return _send(api, host, Command(Verb.RESET))


def drill(api: ComputeApi, host: str, state: State, seconds: float) -> dict[str, Any]:
    """Have the host rehearse a state, or end its drill if that state is Reliable."""
    if state is State.RELIABLE:
        return _send(api, host, Command(Verb.END_DRILL))
    check_duration(seconds)
    return _send(api, host, Command(_DRILLS[state], math.ceil(seconds)))


def override(api: ComputeApi, server: str, changes: Changes) -> Server:
    """Change one server's own priority or exemption, and return the server."""
    if not (host := _server(api, server).host):
        raise BadInput(f"server {server} is on no host, and only its host can do this")
    _send(api, host, Command.override(changes), server)
    return _server(api, server)


def _server(api: ComputeApi, server: str) -> Server:
    if not (found := api.server(server)):
        raise BadInput(f"no server has the ID {server!r}")
    return found


def _send(
    api: ComputeApi, host: str, command: Command, server: str | None = None
) -> dict[str, Any]:
    (service,) = services(api, [host])
    if not service.up:
        raise BadInput(f"{host} is down in Nova's list of services")
    return host_commands.send(api, host, command, server)


def check_duration(seconds: float) -> None:
    if not 1 <= seconds <= LONGEST:
        raise BadInput("the time is not between 1 second and 30 days")
