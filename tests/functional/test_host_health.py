import contextlib
import errno
import itertools
import json
import os
import shutil
from concurrent import futures
from pathlib import Path
from unittest import mock

import keystoneauth1.exceptions
import pytest
from nova import context, objects

from nova_uniserver.compute.health import state_file
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health.predictors import Trend
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import Machine
from tests.functional.site import UNCORRECTED

DAY = 86400


@pytest.fixture
def site(open_site):
    return open_site(hosts=1)


def corrected(count):
    return ErrorCount(Component.MEMORY, Severity.CORRECTED, count)


def skip_time(site, seconds):
    machine = site.machines["a"]
    clock = machine.clock
    machine.clock = lambda: clock() + seconds
    site.await_polls("a")


def state_path(site):
    return state_file.location(site.directory, "a")


def report(site):
    site.machines["a"].manager.update_available_resource(context.get_admin_context())


def await_saved(site, state):
    def saved():
        record = state_file.load(state_path(site))
        return record and record.health.state == state

    wait_until(saved, "the state file")


def states(site):
    """Each state that has been announced, without repetitions."""
    told = (event.facts["state"] for event in site.events_of(Kind.STATE, host="a"))
    return [state for state, _ in itertools.groupby(told)]


@contextlib.contextmanager
def writes_failing(site, cause):
    folder, real = state_path(site).parent, Path.open

    def refuse(path, mode="r", *args, **more):
        if path.parent == folder and not mode.startswith("r"):
            raise OSError(cause, os.strerror(cause))
        return real(path, mode, *args, **more)

    with mock.patch.object(Path, "open", refuse):
        yield


class Edac:
    """One memory controller, on a host that has no other source."""

    def __init__(self, site):
        self.path = site.directory / "sys/devices/system/edac/mc/mc0"
        self.machine = Machine("a")
        self.machine.has_error_call = False

    def set(self, **files):
        self.path.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            draft = self.path.parent.parent / "draft"
            draft.write_text(f"{value}\n")
            draft.replace(self.path / name)


def test_a_host_goes_down_the_states_and_up_again(site):
    assert site.admin.marks("a") == {"RELIABLE"}
    site.machines["a"].suffer(corrected(100))
    site.await_state("a", "unreliable")
    assert site.admin.marks("a") == {"UNRELIABLE"}

    for _ in range(3):
        skip_time(site, 3600)
        site.machines["a"].suffer(corrected(5000))
        site.await_polls("a")
    site.await_state("a", "unavailable")
    assert site.admin.marks("a") == {"UNAVAILABLE"}

    for state in ("unreliable", "reliable"):
        skip_time(site, 2 * DAY)
        site.await_state("a", state)
    assert site.admin.marks("a") == {"RELIABLE"}
    assert len(site.events_of(Kind.STATE)) == 5


def test_a_clean_reboot_for_patching_comes_back_reliable(site):
    site.restart("a", reboot=True)
    assert site.admin.marks("a") == {"RELIABLE"}
    assert site.events_of(Kind.STATE, reason="clean_reboot")


def test_a_killed_service_changes_nothing_but_a_crash_does(site):
    site.restart("a", cleanly=False)
    assert site.admin.marks("a") == {"RELIABLE"}
    site.restart("a", cleanly=False, reboot=True)
    assert site.admin.marks("a") == {"UNRELIABLE"}
    assert site.events_of(Kind.STATE, reason="crash")


def test_a_crash_after_a_clean_restart_is_still_a_crash(site):
    site.restart("a")
    site.restart("a", cleanly=False, reboot=True)
    assert site.events_of(Kind.STATE, reason="crash")


def test_unavailable_outlasts_a_restart_a_crash_and_a_reboot(site):
    site.make_unavailable("a")
    for cleanly, reboot in [(True, False), (False, True), (True, True)]:
        site.restart("a", cleanly=cleanly, reboot=reboot)
        assert site.admin.marks("a") == {"UNAVAILABLE"}


@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_a_crash_counts_although_no_write_has_worked_since_a_clean_stop(site, cause):
    machine = site.machines["a"]
    site.stop(machine)
    with writes_failing(site, cause):
        site.start(machine)
        site.restart("a", reboot=True)
        site.restart("a", cleanly=False)
        assert site.admin.marks("a") == {"RELIABLE"}
        site.stop(machine, cleanly=False)
    machine.boot()
    site.start(machine)
    assert site.admin.marks("a") == {"UNRELIABLE"}


def test_a_state_that_could_not_be_saved_outlasts_a_reboot(site):
    await_saved(site, "reliable")
    with writes_failing(site, errno.ENOSPC):
        site.make_unavailable("a")
        site.restart("a", reboot=True)
        assert site.admin.marks("a") == {"UNAVAILABLE"}


def test_a_lost_state_file_improves_nothing_unless_an_operator_deleted_it(site):
    machine, path = site.machines["a"], state_path(site)
    site.make_unavailable("a")
    for lose, mark in [
        (lambda: path.write_text("{half"), "UNAVAILABLE"),
        (lambda: shutil.rmtree(path.parent), "UNAVAILABLE"),
        (path.unlink, "RELIABLE"),
    ]:
        site.stop(machine)
        lose()
        site.start(machine)
        assert site.admin.marks("a") == {mark}


def test_a_deleted_state_file_counts_for_one_start_although_none_can_be_written(site):
    site.stop(site.machines["a"])
    state_path(site).unlink()
    with writes_failing(site, errno.ENOSPC):
        site.start(site.machines["a"])
        site.make_unavailable("a")
        site.restart("a", cleanly=False, reboot=True)
        assert site.admin.marks("a") == {"UNAVAILABLE"}


@pytest.mark.parametrize("years", [-10, 10])
def test_a_clock_that_is_wrong_at_boot_does_not_shorten_a_probation(site, years):
    machine = site.machines["a"]
    site.make_unreliable("a")
    skip_time(site, 2 * DAY)
    site.stop(machine)
    machine.boot()
    machine.clock_error = years * 365 * DAY
    site.start(machine)
    machine.clock_error = 0
    skip_time(site, 4.9 * DAY)
    assert states(site) == ["reliable", "unreliable"]
    skip_time(site, 0.2 * DAY)
    site.await_state("a", "reliable")


def test_time_in_which_a_host_was_off_is_no_probation(site):
    machine = site.machines["a"]
    site.make_unreliable("a")
    skip_time(site, 2 * DAY)
    site.crash(machine)
    clock = machine.clock
    machine.clock = lambda: clock() + 30 * DAY
    machine.boot()
    site.start(machine)
    skip_time(site, 4.9 * DAY)
    assert states(site) == ["reliable", "unreliable"]
    skip_time(site, 0.2 * DAY)
    site.await_state("a", "reliable")


def test_a_fenced_host_comes_back_unreliable(site):
    site.set_service("a", forced_down=True)
    with futures.ThreadPoolExecutor() as pool:
        booting = pool.submit(site.restart, "a", reboot=True)
        site.await_event(Kind.HELD, host="a")
        site.set_service("a", forced_down=False)
        booting.result()
    assert site.events_of(Kind.STATE, reason="fence")


def test_errors_that_came_while_the_service_was_stopped_count(site):
    machine = site.machines["a"]
    site.stop(machine)
    machine.suffer(UNCORRECTED)
    site.start(machine)
    assert site.admin.marks("a") == {"UNRELIABLE"}


def test_an_unreadable_state_file_is_set_aside(site):
    site.stop(site.machines["a"])
    state_path(site).write_text("{half")
    site.start(site.machines["a"])
    assert site.admin.marks("a") == {"UNRELIABLE"}
    assert site.events_of(Kind.STATE_LOST)[0].alert
    (kept,) = state_path(site).parent.glob("*.unreadable-*")
    assert kept.read_text() == "{half"


@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_the_drain_happens_on_a_full_or_read_only_disk(open_site, monkeypatch, cause):
    site = open_site(hosts=2, recovery=True)
    server = site.boot(3, host="a")
    await_saved(site, "reliable")

    def fail(descriptor):
        raise OSError(cause, os.strerror(cause))

    with monkeypatch.context() as patch:
        patch.setattr(state_file.os, "fsync", fail)
        site.make_unreliable("a")
        site.await_move(server)
        assert site.await_event(
            Kind.STATE_UNSAVED, os.strerror(cause), reason="save"
        ).alert
        assert json.loads(state_path(site).read_text())["health"]["state"] == "reliable"
    await_saved(site, "unreliable")


def test_a_counter_holds_millions_at_first_start_then_wraps_and_resets(open_site):
    site = open_site(hosts=0)
    edac = Edac(site)
    edac.set(ce_count=2**32 - 1, ue_count=7, seconds_since_reset=9000)
    site.start(edac.machine)
    site.add("b", {"uniserver_sources": {"enabled": []}})
    site.start_drains()
    server = site.boot(3, host="a")
    edac.set(ce_count=0)
    site.await_polls("a")
    edac.set(ue_count=0, seconds_since_reset=0)
    site.await_polls("a")
    assert len(site.events_of(Kind.STATE, host="a")) == 1
    assert site.admin.marks("a") == {"RELIABLE"}
    assert site.migrations() == []

    edac.set(ce_count=100)
    site.await_move(server)


def test_a_blind_host_says_so_and_serves_no_probation(open_site):
    site = open_site(hosts=0)
    edac = Edac(site)
    site.start(edac.machine)
    assert site.admin.marks("a") == {"RELIABLE", "BLIND"}
    assert site.events_of(Kind.BLIND, "edac", reason="no_source")[0].alert

    edac.set(ce_count=0, ue_count=0, seconds_since_reset=1)
    site.await_event(Kind.SIGHTED)
    edac.set(ue_count=1)
    site.await_state("a", "unreliable")
    assert site.admin.marks("a") == {"UNRELIABLE"}

    away = edac.path.rename(site.directory / "away")
    wait_until(lambda: "BLIND" in site.admin.marks("a"), "blindness")
    skip_time(site, 30 * DAY)
    away.rename(edac.path)
    wait_until(lambda: "BLIND" not in site.admin.marks("a"), "sight")
    site.await_polls("a")
    assert site.admin.marks("a") == {"UNRELIABLE"}


def test_a_faulty_predictor_means_blind_and_loses_no_errors(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trend, "predict", lambda *_: 1 / 0)
        site.machines["a"].suffer(corrected(100))
        wait_until(lambda: "BLIND" in site.admin.marks("a"), "blindness")
        assert site.await_event(Kind.FAULT, "ZeroDivisionError", reason="poll").alert
        site.boot(0)
    wait_until(lambda: site.admin.marks("a") == {"UNRELIABLE"}, "the verdict")


def test_the_injector_adds_to_the_hypervisors_counts(open_site):
    site = open_site(hosts=0)
    values = site.directory / "values"
    values.write_text("0.1\n")
    injector = {"enabled": True, "values_file": str(values), "interval": 0.01}
    machine = site.add("a", {"uniserver_injector": injector})
    site.await_polls("a")
    assert {each.facts["state"] for each in site.events_of(Kind.STATE)} == {"reliable"}
    values.write_text("1\n" * 100)
    site.await_event(Kind.STATE, reason="risk")
    machine.suffer(UNCORRECTED)
    site.await_polls("a")
    skip_time(site, 7200)
    machine.suffer(UNCORRECTED)
    site.await_polls("a")
    assert states(site)[-1] == "unavailable"


def add_a_trait(site):
    placement = site.admin.placement
    (provider,) = placement.providers("COMPUTE_NODE")
    path = f"/resource_providers/{provider}/traits"
    placement.call("PUT", "/traits/CUSTOM_UNISERVER_OTHER")
    body = placement.call("GET", path)
    placement.call(
        "PUT", path, body | {"traits": [*body["traits"], "CUSTOM_UNISERVER_OTHER"]}
    )


@releases.TRAITS
def test_other_traits_are_left_alone(site):
    add_a_trait(site)
    site.make_unreliable("a")
    assert site.admin.marks("a") == {"UNRELIABLE", "OTHER"}


@releases.TRAITS
def test_a_publication_that_loses_a_race_in_placement_is_repeated_at_once(
    site, monkeypatch
):
    client = site.machines["a"].manager.rt.reportclient
    write, rivals = client.set_traits_for_provider, [add_a_trait]

    def write_too_late(context, provider, traits, generation):
        if "CUSTOM_UNISERVER_UNRELIABLE" in traits and rivals:
            rivals.pop()(site)
        write(context, provider, traits, generation)

    monkeypatch.setattr(client, "set_traits_for_provider", write_too_late)
    site.make_unreliable("a")
    assert site.admin.marks("a") == {"UNRELIABLE", "OTHER"}
    assert not site.events_of(Kind.FAULT)


@releases.TRAITS
def test_traits_that_never_reach_placement_are_a_fault_and_are_sent_again(
    site, monkeypatch
):
    def break_off(*_, **more):
        raise keystoneauth1.exceptions.ConnectFailure

    with monkeypatch.context() as patch:
        patch.setattr(site.machines["a"].manager.rt.reportclient, "put", break_off)
        site.make_unreliable("a")
        site.await_event(Kind.FAULT, reason="publish")
        assert site.admin.marks("a") == {"RELIABLE"}
    site.await_event(Kind.RECOVERED, reason="publish")
    assert site.admin.marks("a") == {"UNRELIABLE"}


@releases.TRAITS
def test_traits_are_sent_although_novas_cache_has_them_already(site):
    tracker = site.machines["a"].manager.rt
    cache = tracker.reportclient._provider_tree
    cache.remove_traits("a", "CUSTOM_UNISERVER_RELIABLE")
    cache.add_traits("a", "CUSTOM_UNISERVER_UNRELIABLE")
    site.make_unreliable("a")
    assert site.admin.marks("a") == {"UNRELIABLE"}


@releases.WHOLE_REPORTS
def test_a_report_that_broke_off_is_not_published_with_the_state(site, monkeypatch):
    site.boot(0)
    with monkeypatch.context() as patch:
        patch.setattr(objects.InstanceList, "get_by_host_and_node", None)
        report(site)
    site.make_unreliable("a")
    assert site.stats("a")["num_instances"] == "1"


@pytest.mark.core
def test_a_published_state_outlasts_a_boot_and_novas_next_report(site):
    site.make_unreliable("a")
    site.boot(0)
    assert site.stats("a")["uniserver_state"] == "unreliable"
    report(site)
    assert site.stats("a")["uniserver_state"] == "unreliable"
    assert site.stats("a")["num_instances"] == "1"
    assert site.admin.marks("a") == {"UNRELIABLE"}


def test_a_node_that_nova_has_forgotten_is_published_all_the_same(site):
    site.machines["a"].manager.rt.compute_nodes.clear()
    site.make_unreliable("a")
    assert not site.events_of(Kind.FAULT)


def test_a_bad_option_refuses_the_start(open_site):
    site = open_site(hosts=0)
    with pytest.raises(BadInput, match=r"\[uniserver\] predictor: 'oracle'"):
        site.add("a", {"uniserver": {"predictor": "oracle"}})
