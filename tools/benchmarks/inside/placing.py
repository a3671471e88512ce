"""Times Nova's scheduler manager and ours, in one process, on the real placement."""

import contextlib
import gc
import time
import uuid
from collections.abc import Callable
from typing import Any

import oslo_messaging
from nova import context, objects
from nova.scheduler.manager import SchedulerManager
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.reporting import events
from nova_uniserver.scheduler.manager import UniServerSchedulerManager
from tools.benchmarks import crowded, figures
from tools.benchmarks.inside.crowd import Crowd
from tools.labcloud.plan import LabError

HOSTS, MANY_HOSTS = 1000, 10_000
PLACEMENTS, CHOICES, CHOICES_AMONG_MANY = 60, 15, 5


def scheduler() -> dict[str, Any]:
    crowd = Crowd()
    crowd.grow_to(HOSTS)
    usual = gc.get_threshold()
    stock, ours = _Scheduler(SchedulerManager), _Scheduler(UniServerSchedulerManager)
    raised = gc.get_threshold()

    def place(which: _Scheduler, threshold: tuple[int, int, int]) -> float:
        crowd.mark(ours=which is ours)
        gc.set_threshold(*threshold)
        return which.place()

    theirs, own, tuned = _in_turns(
        PLACEMENTS,
        lambda: place(stock, usual),
        lambda: place(ours, raised),
        lambda: place(stock, raised),
    )
    return {
        "hosts": HOSTS,
        "stock_s": figures.spread(theirs),
        "ours_s": figures.spread(own),
        "tuned_s": figures.spread(tuned),
        "ratio": figures.ratio(own, theirs),
        "ratio_to_tuned": figures.ratio(own, tuned),
    }


def preempt() -> dict[str, Any]:
    conf.register(cfg.CONF)
    cfg.CONF.set_override("dry_run", True, "uniserver")
    crowd = Crowd()
    crowd.grow_to(HOSTS)
    stock, ours = _Scheduler(SchedulerManager), _Scheduler(UniServerSchedulerManager)
    plain, choice = _in_turns(CHOICES, stock.place, ours.choose_victims)
    del stock
    crowd.grow_to(MANY_HOSTS)
    ours.hear_from_hosts()
    (among_many,) = _in_turns(CHOICES_AMONG_MANY, ours.choose_victims)
    return {
        "plain_s": figures.spread(plain),
        "choice_s": figures.spread(choice),
        "choice_among_10000_s": figures.spread(among_many),
        "ratio": figures.ratio(choice, plain),
        "growth": figures.ratio(among_many, choice),
    }


def _in_turns(rounds: int, *jobs: Callable[[], float]) -> list[list[float]]:
    """Return each job's times, after a warm-up. Each goes first as often as last."""
    times: list[list[float]] = [[] for _ in jobs]
    for number in range(rounds + 1):
        for index in sorted(range(len(jobs)), reverse=bool(number % 2)):
            times[index].append(jobs[index]())
        print(number, *(f"{each[-1]:.3f}" for each in times), flush=True)
    return [each[1:] for each in times]


class _Scheduler:
    def __init__(self, manager: type[Any]) -> None:
        self._manager, self._admin = manager(), context.get_admin_context()
        self.hear_from_hosts()

    def hear_from_hosts(self) -> None:
        """Fill Nova's cache of servers, or it makes one slow query for each host."""
        (cell,) = self._manager.host_manager.cells.values()
        with context.target_cell(self._admin, cell) as there:
            hosts = [node.host for node in objects.ComputeNodeList.get_all(there)]
            servers = objects.InstanceList.get_uuids_by_host(there, hosts[0])
        self._spec = objects.RequestSpec.get_by_instance_uuid(self._admin, servers[0])
        for host in hosts:
            info = {"instances": {}, "updated": True}
            self._manager.host_manager._instance_info[host] = info

    def place(self) -> float:
        server = str(uuid.uuid4())
        seconds = self._time(server, crowded.FITS)
        client = self._manager.placement_client
        if not client.delete_allocation_for_instance(self._admin, server, force=True):
            raise LabError("a server that fits was not placed")
        return seconds

    def choose_victims(self) -> float:
        """Return the seconds from a request until a dry run has named its victims."""
        told: list[events.Event] = []
        with events.listening(told.append):
            seconds = self._time(str(uuid.uuid4()), crowded.EVICTS)
        victims = [
            each.sentence
            for each in told
            if each.kind is events.Kind.DRY_RUN and each.reason == "request"
        ]
        if len(victims) != 2 or not all("of priority 0" in each for each in victims):
            raise LabError(f"that is not the best plan: {told}")
        return seconds

    def _time(self, server: str, size: tuple[int, int]) -> float:
        spec = self._spec.obj_clone()
        spec.instance_uuid, spec.requested_destination = server, None
        spec.requested_resources = []
        spec.flavor = objects.Flavor.get_by_name(self._admin, crowded.flavor(size))
        tenant = context.RequestContext(spec.user_id, spec.project_id)
        # Or one would pay for the other's garbage.
        gc.collect()
        began = time.perf_counter()
        with contextlib.suppress(oslo_messaging.ExpectedException):
            self._manager.select_destinations(
                tenant,
                spec_obj=spec,
                instance_uuids=[server],
                return_objects=True,
                return_alternates=True,
            )
        return time.perf_counter() - began
