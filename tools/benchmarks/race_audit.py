"""Judges a race from what Nova and placement recorded. It imports none of our code.

It counts in vCPUs, and relies on the race's shape: nothing is deleted or restored,
and the hosts that fail hold no victims. Every time errs in the scheduler's favour.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Request:
    """A boot, or one try of a drain."""

    server: str
    vcpus: int
    high: bool
    #: No later than it was made, and no earlier than it was over.
    asked: float
    answered: float
    #: None if it was refused.
    host: str | None


@dataclasses.dataclass(frozen=True)
class Resident:
    """A server that was on a sound host before the race."""

    host: str
    vcpus: int
    evictable: bool


@dataclasses.dataclass(frozen=True)
class Race:
    capacity: int
    sound_hosts: Sequence[str]
    residents: Mapping[str, Resident]
    requests: Sequence[Request]
    #: Each server that was shelved, and the newcomer that the log blames, if any.
    victims: Mapping[str, str | None]
    #: The host and vCPUs of each server that has a host, over time and at the end.
    samples: Sequence[Mapping[str, tuple[str, int]]]
    #: The consumer, host and vCPUs of each allocation at the end.
    allocations: Collection[tuple[str, str, int]]


def audit(race: Race) -> dict[str, int]:
    at_the_end = {(server, *where) for server, where in race.samples[-1].items()}
    return {
        "requests": len(race.requests),
        "refused": sum(each.high and not each.host for each in race.requests),
        "evictions": len(race.victims),
        "needless_evictions": len(_needless(race)),
        "wrongly_refused": sum(_wrongly_refused(race, each) for each in race.requests),
        "overcommitted_hosts": len(_overcommitted(race)),
        "leaked_allocations": len(at_the_end ^ set(race.allocations)),
    }


def _needless(race: Race) -> set[str]:
    """Victims that were forbidden, served nobody, or were not needed to serve them."""
    arrivals = {each.server: each for each in race.requests if each.high and each.host}
    # A low-priority server that slipped into a victim's room is no excuse.
    room = {host: _room(race, host, arrivals.values()) for host in race.sound_hosts}
    needless = set()
    for server, newcomer in race.victims.items():
        victim, request = race.residents.get(server), arrivals.get(newcomer or "")
        if not (
            victim and victim.evictable and request and request.host == victim.host
        ):
            needless.add(server)
        elif victim.vcpus <= room[victim.host] or _had_room_elsewhere(race, request):
            room[victim.host] -= victim.vcpus
            needless.add(server)
    return needless


def _had_room_elsewhere(race: Race, request: Request) -> bool:
    """On a host that has not changed since before the request."""
    return any(
        _room(race, host, race.requests) >= request.vcpus
        for host in race.sound_hosts
        if all(r.answered < request.asked for r in race.requests if r.host == host)
    )


def _room(race: Race, host: str, arrivals: Iterable[Request]) -> int:
    stayed = (each for name, each in race.residents.items() if name not in race.victims)
    return race.capacity - _load(host, stayed) - _load(host, arrivals)


def _wrongly_refused(race: Race, request: Request) -> bool:
    """Whether a host had room beside all that had been asked for and must stay."""
    if request.host or not request.high:
        return False
    fixed = [each for each in race.residents.values() if not each.evictable]
    # A low-priority server that was up before the request could have been evicted.
    rivals = [
        each
        for each in race.requests
        if each.asked <= request.answered
        and (each.high or each.answered >= request.asked)
    ]
    return any(
        _load(host, fixed) + _load(host, rivals) + request.vcpus <= race.capacity
        for host in race.sound_hosts
    )


def _overcommitted(race: Race) -> set[str]:
    return {
        host
        for sample in race.samples
        for host in {host for host, _ in sample.values()}
        if sum(vcpus for at, vcpus in sample.values() if at == host) > race.capacity
    }


def _load(host: str, servers: Iterable[Resident | Request]) -> int:
    return sum(each.vcpus for each in servers if each.host == host)
