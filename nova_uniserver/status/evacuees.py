"""Reads the servers of a fenced host, with as much of their history as is needed."""

import dataclasses
from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi, migration
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.capabilities import Environment, Features
from nova_uniserver.policy.migrations import EVACUATION, Migration
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import EvacuationCase
from nova_uniserver.policy.recovery.restore import Requester, ServerAction
from nova_uniserver.policy.scheduling import stores
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.zone_ties import ZoneTieReader


@dataclasses.dataclass(frozen=True)
class Evacuee:
    server: Server
    case: EvacuationCase
    #: Why its history cannot be read. Nothing may then be done to the server.
    unreadable: str = ""

    @property
    def label(self) -> str:
        return events.server_label(self.server.name, self.server.id)


@dataclasses.dataclass
class EvacueeReader:
    compute: ComputeApi
    priorities: PrioritySettings
    environment: Environment
    #: Only the thread that evacuates gives one, and so raises alerts.
    executor: Executor | None = None
    #: Ours, where that is not the one who is logged in.
    user: str | None = None
    #: Whether to read shares, ports and images too. A recovery spares itself those
    #: calls, since Nova refuses such a server before it does anything to it.
    thorough: bool = False

    def __post_init__(self) -> None:
        self._placement = PlacementApi(self.compute.access)
        self._reader = FeatureReader(self.compute)
        self._zone_ties = ZoneTieReader(self.compute)
        #: By host. Outside an evacuation, a history changes only with its server.
        self._known: dict[str, dict[str, Evacuee]] = {}

    def of_living(self, host: str) -> list[Evacuee]:
        """Return the servers of a host that is not fenced, as if it had just been."""
        return self.of(host, RecoveryRecord("", clock.now()))

    def of(self, host: str, record: RecoveryRecord) -> list[Evacuee]:
        """Return the servers of a fenced host. An unchanged one costs no call."""
        known, found = self._known.get(host, {}), {}
        servers = self.compute.servers_on(host, expected=known)
        new = (s for s in servers if s.id not in known or known[s.id].unreadable)
        shared = self._shared({each.node for each in new if each.node})
        for server in servers:
            last = known.get(server.id)
            if last and last.server == server and _is_stable(last, record):
                found[server.id] = last
                continue
            each = Evacuee(server, self._case(host, record.since, server))
            plain = server.state == "active" and server.running and not server.task
            try:
                each = self._with_request(self._with_disks(each, last, shared))
                found[server.id] = (
                    self.with_history(each) if last or not plain else each
                )
            except (Refused, Unreachable) as error:
                found[server.id] = dataclasses.replace(each, unreadable=str(error))
                if self.executor:
                    predicate = f"cannot read the history of {each.label}: {error}"
                    self.executor.report_once(
                        Kind.STRANDED,
                        predicate,
                        server.id,
                        host,
                        reason="history_unreadable",
                    )
        self._known[host] = self._with_zone_ties(host, record, found)
        return self.last(host)

    def as_listed(self, server: Server, *, shared: bool, dead: bool) -> Evacuee:
        """Return a server as far as Nova's list shows it, without any call.

        Shared tells whether its host has published a store, and dead whether it is
        down. There a failed evacuation may have erased the evidence that a server ran.
        """
        case = dataclasses.replace(
            self._case(server.host or "", clock.now(), server),
            local_disk=not (server.on_volumes or shared),
            features=server.features(),
            off=server.off and not (dead and server.state == "error"),
        )
        return Evacuee(server, case)

    def last(self, host: str) -> list[Evacuee]:
        """Return the host's servers as they were last read, without any call."""
        return list(self._known.get(host, {}).values())

    def with_history(self, each: Evacuee) -> Evacuee:
        """Return the evacuee with all its actions and migrations, or raise Refused."""
        server, api = each.server, self.compute
        records = api.actions_if_any(server.id)
        moves = list(map(migration, api.migrations_of(server.id, records)))
        if server.task == "rebuilding":
            moves = self._with_destinations(server, moves)
        case = dataclasses.replace(
            each.case, moves=moves, actions=self._actions(server, records)
        )
        if evacuation.refused(case):
            # Nova writes the fault after the state, but before it ends the action.
            now = api.server(server.id)
            case = dataclasses.replace(case, fault=now.fault if now else "")
        return Evacuee(server, case)

    def mark_stale(self, each: Evacuee) -> None:
        """Have its history reread, as a try can fail without a visible change."""
        changed = dataclasses.replace(each.server, updated="")
        self._known[each.case.host][each.server.id] = Evacuee(changed, each.case)

    def forget(self, host: str) -> None:
        """Drop what has been read about this host's servers."""
        self._known.pop(host, None)

    def keep_only(self, hosts: Collection[str]) -> None:
        """Drop what has been read about the servers of all other hosts."""
        self._known = {h: each for h, each in self._known.items() if h in hosts}

    def guarding_nodes(self) -> set[str]:
        """Return the nodes that run our service, and not in a dry run."""
        known = self._placement.traits(marks.PREFIX)
        acting = [f"!{trait}" for trait in known & {marks.DRY_RUN}]
        return {
            name
            for state in known.intersection(marks.STATE_TRAITS.values())
            for name in self._placement.providers(state, *acting).values()
        }

    def _case(self, host: str, since: float, server: Server) -> EvacuationCase:
        return EvacuationCase(
            host,
            since,
            server.rank(self.priorities),
            server.state,
            server.task,
            off=server.off,
            local_disk=False,
            environment=self.environment,
            # Of the releases that we support, the same ones can do both.
            can_arrive_stopped=self.compute.is_newer_than_ocata(),
        )

    def _with_zone_ties(
        self, host: str, record: RecoveryRecord, found: dict[str, Evacuee]
    ) -> dict[str, Evacuee]:
        servers = [(each.server, each.case.fault) for each in found.values()]
        tied = self._zone_ties.read(host, record.zone, servers) if record.zone else {}
        return {
            server: dataclasses.replace(
                each, case=dataclasses.replace(each.case, zone_tie=tied.get(server))
            )
            for server, each in found.items()
        }

    def _shared(self, nodes: Collection[str]) -> set[str]:
        """Return those of these providers whose hosts have published a store."""
        find, trait = self._placement.find, ("required", marks.SHARED_DISKS)
        with suppress_refusal(HTTPStatus.BAD_REQUEST):
            return {node for node in nodes if find([("name", node), trait])}
        # No host has created the trait yet.
        return set()

    def _with_disks(
        self, each: Evacuee, last: Evacuee | None, shared: set[str]
    ) -> Evacuee:
        server = each.server
        if last and not last.unreadable:
            on_volume, local = last.server.boots_from_volume, last.case.local_disk
            server = dataclasses.replace(server, boots_from_volume=on_volume)
            features = last.case.features
        else:
            if server.has_volumes or server.node not in shared:
                server = self.compute.with_root_disk(server)
            local = not (server.on_volumes or server.node in shared)
            features = self._features(server)
        case = dataclasses.replace(each.case, local_disk=local, features=features)
        if server.task in evacuation.DISKS_IN_TRANSIT and case.can_arrive_stopped:
            summary = None if server.on_volumes else self._summary(server)
            outside = server.on_volumes or stores.is_rbd(
                summary.status.store if summary else ""
            )
            case = dataclasses.replace(case, disks_outside_folder=outside)
        return Evacuee(server, case)

    def _with_request(self, each: Evacuee) -> Evacuee:
        """Note a request that the server's host would carry out when it returns."""
        if not evacuation.may_be_queued(each.server.task):
            return each
        summary = self._summary(each.server)
        live = not (summary and summary.drops_late_requests)
        return Evacuee(each.server, dataclasses.replace(each.case, live_request=live))

    def _summary(self, server: Server) -> host_summary.HostSummary | None:
        """Return what the server's host has last published, if it runs our service."""
        for provider in self._placement.find([("name", server.node or "")]):
            view = self.compute.call("GET", f"/os-hypervisors/{provider}")
            return host_summary.read(view["hypervisor"]["cpu_info"])
        return None

    def _features(self, server: Server) -> Features:
        if self.thorough:
            return self._reader.read(server)
        if self.environment.reads_volume_keys is False:
            encrypted = self._reader.has_encrypted_volume(server)
            return dataclasses.replace(server.features(), encrypted_volume=encrypted)
        return server.features()

    def _actions(
        self, server: Server, records: list[dict[str, Any]]
    ) -> list[ServerAction]:
        found = action_list.read(records, self.user or self.compute.user())
        if outcome := self._last_foreign_evacuation(server, records, found):
            return outcome
        last = evacuation.last_power_action(found)
        at_rest = server.state == "stopped" and not server.task
        if at_rest or not last or last.name not in evacuation.POWER_REQUESTS:
            return found
        request = next(
            each["request_id"]
            for each in records
            if each["action"] == last.name and not each["message"]
        )
        if not self.compute.finished(server.id, request):
            found[found.index(last)] = dataclasses.replace(last, unfinished=True)
        return found

    def _last_foreign_evacuation(
        self, server: Server, records: list[dict[str, Any]], actions: list[ServerAction]
    ) -> list[ServerAction] | None:
        """Return the actions with the start or stop that such an evacuation implies.

        Its microversion decides whether the guest runs afterwards, and only its steps
        show that. Return None if the guest has been started or stopped since.
        """
        last = evacuation.last_power_action(actions)
        since = actions[: actions.index(last)] if last else actions
        requests = (r["request_id"] for r in records if r["action"] == "evacuate")
        for index, action in enumerate(since):
            if action.name != "evacuate":
                continue
            request = next(requests)
            if action.by is Requester.US or action.failed:
                continue
            if self.compute.succeeded(server.id, request, ["compute_rebuild_instance"]):
                off = "compute_stop_instance" in self.compute.steps(server.id, request)
                implied = dataclasses.replace(action, name="stop" if off else "start")
                return [*actions[:index], implied, *actions[index:]]
        return None

    def _with_destinations(
        self, server: Server, moves: list[Migration]
    ) -> list[Migration]:
        """Add the destinations that only placement shows, as they have not answered."""
        unnamed = [
            m
            for m in moves
            if m.kind == EVACUATION and m.unfinished and not m.destination
        ]
        claim = self._placement.claim(server.id) if unnamed else None
        if not claim or len(claim.resources) == 1:
            return moves
        hosts = set(map(self.compute.host_of, claim.resources)) - {None, server.host}
        host = hosts.pop() if len(hosts) == 1 else None
        return [
            dataclasses.replace(m, destination=host) if m in unnamed else m
            for m in moves
        ]


def _is_stable(each: Evacuee, record: RecoveryRecord) -> bool:
    """Return whether its history stays as it is until the server changes."""
    case = each.case
    if each.unreadable or case.task or case.since != record.since:
        return False
    moves = [m for m in evacuation.open_moves(case) if m.kind == EVACUATION]
    request = next((a for a in case.actions if a.name == "evacuate"), None)
    ended = not moves or bool(request and request.failed)
    return ended and not any(move.unfinished for move in moves)
