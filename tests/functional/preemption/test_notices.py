"""A victim gets notice of its eviction, and gains nothing but the promised time."""

import pytest
from nova import exception

from nova_uniserver import clock
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.client import TASK
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Refused
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.preemption.notice import VictimNotice
from tests.functional import releases
from tests.functional.machine import MachineDriver
from tests.functional.notices import LONG, OPT_IN, Owner, fail_writes, forged
from tests.functional.preemption.test_killed import Killed, kill_after  # noqa: F401
from tests.functional.recovery.conftest import open_cluster  # noqa: F401

pytestmark = releases.CLAIMS

#: Each would leave the server in a state in which Nova does not shelve it, or move it.
ESCAPES = {
    "os-stop": None,
    "pause": None,
    "suspend": None,
    "rescue": {},
    "reboot": {"type": "HARD"},
    "createImage": {"name": "busy"},
    "shelve": None,
}


def request_room(site):
    return site.admin.request("newcomer", site.admin.flavor(3, 4))


@pytest.mark.core
def test_a_victim_cannot_escape_and_its_acknowledgement_starts_the_eviction(small):
    site = small()
    owner = Owner(site)
    victim = owner.boot(0, 4, seconds=10 * LONG)
    site.start_drains()
    began, newcomer = clock.now(), request_room(site)
    notice = owner.await_notice(victim, "shelve")
    assert notice["why"] == "room_needed"
    # The operator's limit cuts the flavor's promise.
    assert began <= times.seconds(notice["not_before"]) - LONG <= clock.now() + 1

    resize = {"resize": {"flavorRef": site.admin.flavor(3)}}
    for action, arguments in (ESCAPES | resize).items():
        with pytest.raises(Refused) as refusal:
            owner.act(victim, action, arguments)
        assert refusal.value.status == 409, action
    owner.write(victim, "ack-000000000000")
    owner.call("PUT", f"/servers/{victim}", {"server": {"name": "x" * 255}})
    site.await_rounds()
    assert site.runs(victim)
    assert not site.evicted()

    owner.acknowledge(victim, notice)
    site.await_server(newcomer, "ACTIVE")
    site.await_server(victim, "SHELVED_OFFLOADED")
    site.delete(newcomer)
    site.await_server(victim, "ACTIVE")
    owner.await_no_notice(victim)
    site.await_true_allocations()


def test_a_forged_or_deleted_notice_or_a_lock_does_not_move_the_deadline(small):
    site = small()
    owner = Owner(site)
    forger, eraser = (owner.boot(0, 2, seconds=8) for _ in range(2))
    owner.write(eraser, "ack-000000000000")
    newcomer = request_room(site)
    notices = {each: owner.await_notice(each, "shelve") for each in (forger, eraser)}
    owner.write(forger, forged(notices[forger]))
    owner.act(forger, "lock")
    owner.erase(eraser)

    site.await_server(newcomer, "ACTIVE")
    for server, notice in notices.items():
        site.await_server(server, "SHELVED_OFFLOADED")
        listed = owner.call("GET", f"/servers/{server}/os-instance-actions")
        (shelve,) = (a for a in listed["instanceActions"] if a["action"] == "shelve")
        # The notice rounds its time up.
        due = times.seconds(notice["not_before"]) - 1
        assert times.seconds(shelve["start_time"]) >= due


def test_nothing_waits_for_a_full_quota_or_for_an_owner_without_a_promise(small):
    site = small(options={"quota": {"metadata_items": 2}})
    owner = Owner(site)
    full = owner.boot(0, 2, seconds=LONG, metadata={"one": "1", "two": "2"})
    wish = OPT_IN | {"uniserver:notice_seconds": str(LONG)}
    asking = owner.boot(0, 1, metadata=OPT_IN)
    wishing = owner.boot(0, 1, metadata=wish)

    site.await_server(request_room(site), "ACTIVE")
    assert site.evicted() == {full, asking, wishing}
    assert site.events_of(Kind.NOTICE, server=full, reason="notice_refused")
    assert owner.server(full)["metadata"] == {"one": "1", "two": "2"}
    assert owner.await_notice(asking, "shelve")


def test_a_victim_outlasts_a_restart_of_its_service_and_can_be_deleted(small):
    site = small()
    owner = Owner(site)
    victim = owner.boot(0, 4, seconds=LONG)
    newcomer = request_room(site)
    owner.await_notice(victim, "shelve")
    task = owner.server(victim)[TASK]
    site.restart("a", cleanly=False)
    assert (site.status(victim), owner.server(victim)[TASK]) == ("ACTIVE", task)

    owner.call("DELETE", f"/servers/{victim}")
    site.await_server(newcomer, "ACTIVE")
    site.await_true_allocations()


def test_all_victims_stay_if_their_newcomer_is_deleted_during_the_last_wait(small):
    site = small()
    owner = Owner(site)
    patient, ready = (owner.boot(0, seconds=LONG) for _ in range(2))
    asking, silent = owner.boot(0, metadata=OPT_IN), owner.boot(0)
    site.start_drains()
    newcomer = request_room(site)
    owner.await_notice(patient, "shelve")
    owner.acknowledge(ready, owner.await_notice(ready, "shelve"))
    site.await_rounds()
    site.delete(newcomer)

    for victim in (patient, ready, asking, silent):
        owner.await_no_notice(victim)
        site.await_server(victim, "ACTIVE")
    site.await_true_allocations()
    assert not site.events_of(Kind.EVICTING)
    assert not site.events_of(Kind.NOTICE, server=asking)


def test_one_servers_notice_does_not_help_its_owner_to_save_another(small):
    site = small()
    owner = Owner(site)
    promised, silent = owner.boot(0, 2, seconds=LONG), owner.boot(0, 2)
    newcomer = request_room(site)
    notice = owner.await_notice(promised, "shelve")
    with pytest.raises(Refused) as refusal:
        owner.act(silent, "rescue", {})
    assert refusal.value.status == 409
    owner.act(silent, "lock")
    assert not site.evicted()
    owner.acknowledge(promised, notice)

    site.await_server(newcomer, "ACTIVE")
    assert site.evicted() == {promised, silent}
    assert not owner.notice(silent)
    site.await_true_allocations()


@pytest.mark.parametrize("how", ["exempt", "rescue"])
def test_no_victim_goes_if_a_stopped_one_stays_after_the_wait(open_cluster, how):  # noqa: F811
    cluster = open_cluster(1, vcpus=4)
    owner = Owner(cluster)
    promised, stopped = owner.boot(0, 2, seconds=LONG), owner.boot(0, 2)
    owner.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")
    newcomer = request_room(cluster)
    notice = owner.await_notice(promised, "shelve")
    if how == "exempt":
        assert cluster.command("server", "set", stopped, "--exempt")[0] == 0
    else:
        owner.act(stopped, "rescue", {})
    owner.acknowledge(promised, notice)

    cluster.await_server(newcomer, "ERROR")
    cluster.await_server(promised, "ACTIVE")
    assert not cluster.events_of(Kind.EVICTING, server=promised)
    cluster.await_true_allocations()


def test_no_time_is_promised_in_which_an_owner_could_soft_delete_the_victim(small):
    site = small(options={"DEFAULT": {"reclaim_instance_interval": 3600}})
    owner = Owner(site)
    victim = owner.boot(0, 4, seconds=LONG)
    newcomer = request_room(site)
    notice = owner.await_notice(victim, "shelve")
    assert times.seconds(notice["not_before"]) <= clock.now() + 1
    site.await_server(newcomer, "ACTIVE")
    assert site.evicted() == {victim}


@pytest.mark.parametrize("action", ["createImage", "reboot", "rescue"])
def test_a_victim_is_shelved_although_its_owner_acts_right_after_the_wait(
    small, monkeypatch, action
):
    site = small()
    owner, end_wait = Owner(site), VictimNotice.end_wait
    victim = owner.boot(0, 4, seconds=LONG)
    shelve, refusals = ComputeApi.shelve, []

    def act_after(notice):
        untouched = end_wait(notice)
        owner.act(victim, action, ESCAPES[action])
        return untouched

    def record_refusal(api, server):
        try:
            shelve(api, server)
        except Refused as error:
            refusals.append(error.status)
            raise

    # The host begins the owner's action only once Nova has refused the shelve.
    name = {"createImage": "snapshot"}.get(action, action)
    work = getattr(MachineDriver, name)

    def work_late(*args, **more):
        wait_until(lambda: refusals, "Nova to refuse the shelve")
        return work(*args, **more)

    monkeypatch.setattr(VictimNotice, "end_wait", act_after)
    monkeypatch.setattr(ComputeApi, "shelve", record_refusal)
    monkeypatch.setattr(MachineDriver, name, work_late)
    newcomer = request_room(site)
    owner.acknowledge(victim, owner.await_notice(victim, "shelve"))

    site.await_server(newcomer, "ACTIVE")
    site.await_server(victim, "SHELVED_OFFLOADED")
    assert refusals == [409]
    assert not site.events_of(Kind.EVICTION_FAILED)


def test_a_fault_in_nova_does_not_void_a_victims_promise(small, monkeypatch):
    site = small()
    owner, faults = Owner(site), iter([True])
    victim = owner.boot(0, 4, seconds=LONG)
    fail_writes(monkeypatch, lambda _: next(faults, False))
    newcomer = request_room(site)
    notice = owner.await_notice(victim, "shelve")
    assert not site.evicted()
    owner.acknowledge(victim, notice)
    site.await_server(newcomer, "ACTIVE")


def test_a_pause_stops_an_eviction_and_server_set_says_so(open_cluster):  # noqa: F811
    cluster = open_cluster(1, vcpus=4)
    owner = Owner(cluster)
    victim = owner.boot(0, 4, seconds=LONG)
    newcomer = request_room(cluster)
    notice = owner.await_notice(victim, "shelve")
    status, message = cluster.command("server", "set", victim, "--exempt")
    assert status
    assert "nova-uniserver pause a" in message

    assert cluster.command("pause", "a", "--for", "1h")[0] == 0
    owner.acknowledge(victim, notice)
    cluster.await_server(newcomer, "ERROR")
    assert not cluster.evicted()
    assert cluster.command("server", "set", victim, "--exempt")[0] == 0


def test_a_victim_is_freed_if_the_scheduler_is_killed_during_the_wait(
    small,
    kill_after,  # noqa: F811
    monkeypatch,
):
    def die(notice):
        raise Killed

    monkeypatch.setattr(VictimNotice, "is_over", die)
    monkeypatch.setattr("nova_uniserver.policy.notices._EVICTION_BEGINS", 1)
    site = small(options={"DEFAULT": {releases.RPC_TIMEOUT: 15}})
    owner = Owner(site)
    victim = owner.boot(0, 4, seconds=LONG)
    site.await_server(request_room(site), "ERROR")
    assert owner.server(victim)[TASK]
    assert owner.notice(victim)

    site.start_drains()
    site.await_event(Kind.RESET, server=victim, reason="notice_abandoned")
    owner.await_no_notice(victim)
    site.await_server(victim, "ACTIVE")
    site.await_true_allocations()
    assert site.runs(victim)
    assert not site.evicted()


@releases.VALIDATORS
@pytest.mark.parametrize(
    "spec", ["notice_seconds=-1", "notice_seconds=1m", "notices=ok"]
)
def test_the_validator_refuses_a_bad_value(spec):
    from nova_uniserver.scheduler import validator

    name, value = f"uniserver:{spec}".split("=")
    (rule,) = (each for each in validator.register() if each.name == name)
    rule.validate(name, "1")
    with pytest.raises(exception.ValidationError):
        rule.validate(name, value)
