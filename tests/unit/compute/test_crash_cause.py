"""What a host says about its crash, from real sources and across restarts."""

import dataclasses
import os

import pytest

from nova_uniserver import conf
from nova_uniserver.compute.health import startup, state_file
from nova_uniserver.compute.health.monitor import CRASH_WINDOW, Monitor
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.sources import pstore
from nova_uniserver.sources.base import Reading, SourceError
from nova_uniserver.sources.bmc.entries import Entry, Event
from nova_uniserver.sources.dimms import DimmSource
from nova_uniserver.sources.rasdaemon import RasdaemonSource
from nova_uniserver.sources.reader import Reader
from tests.unit.sources.ras import Ras

RULES = conf.health.settings(conf.load())
PANIC = "Panic#1 Part1\n<0>[ 81.5] Kernel panic - not syncing: Fatal machine check\n"


class Log:
    """A source that can be out of reach, as a BMC is."""

    name, survives_reboot = "log", True

    def __init__(self):
        self.records, self.errors, self.down = [], [], False

    def read(self, cursor, now):
        if self.down:
            raise SourceError("no answer")
        new = self.records[cursor["next"] :] if cursor else []
        errors, self.errors = self.errors, []
        return Reading(errors, {"next": len(self.records)}, crash_causes=new)


class Host:
    def __init__(self, root):
        self.root, self.log, self.ras = root, Log(), Ras(root / "ras.db")
        self.boots, self.time, self.events = 0, 1.8e9, []
        self.start()

    def start(self, **facts):
        past = startup.PreviousRun(state_file.load(self.root / "state"))
        boot = str(self.boots)
        self.record = startup.first_record(past, boot, self.time, RULES, **facts)
        settings = SourceSettings((), self.root / "sys", 60, self.ras.path)
        reader = Reader(
            [self.log, pstore.PstoreSource(settings), RasdaemonSource(settings)],
            past.record.cursors if past.record else {},
            rebooted=past.file_predates(boot),
            timeout=60,
        )
        self.monitor = Monitor(
            Executor("Host a", False, host="a"),
            self.record.health,
            RULES,
            lambda now: reader.read(now, wait_for_all=True),
            self.time,
            self.time,
        )
        return self.poll()

    def poll(self, after=10):
        self.time += after
        with events.listening(self.events.append):
            self.monitor.poll(self.time, self.time)
        self.save(health=self.monitor.health, cursors=self.monitor.result.cursors)
        return self.monitor.health

    def save(self, **changes):
        self.record = dataclasses.replace(self.record, **changes)
        state_file.save(self.root / "state", self.record)

    def reboot(self, *, cleanly=False, **facts):
        self.save(stopped_cleanly=cleanly)
        self.boots += 1
        return self.start(**facts)

    def dump(self, text=PANIC, name="dmesg-ramoops-0"):
        path = self.root / pstore.ARCHIVE / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (self.time, self.time))
        return path

    @property
    def codes(self):
        return [each.reason for each in self.events if each.kind is events.Kind.CRASH]


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize("fenced", [False, True])
def test_a_panic_is_named_once(host, fenced):
    host.dump(name="1700000000/001/dmesg-efi_pstore-170000000001001")
    assert "Fatal machine check" in host.reboot(fenced=fenced).reason
    assert "Fatal machine check" in host.start().reason
    assert host.codes == ["cause_logged"]


@pytest.mark.parametrize("fenced", [False, True])
def test_the_fences_own_power_off_is_no_cause(host, fenced):
    logged = (Event.THERMAL_TRIP, Event.POWER_OFF, Event.POWER_LOST)
    trip, off, lost = host.log.records = [Entry("", 0, e).crash_cause for e in logged]
    causes = host.reboot(fenced=fenced).crash.causes
    assert (trip in causes, off in causes, lost in causes) == (True, *[not fenced] * 2)


def test_an_uncorrected_error_names_its_part(host):
    host.ras.memory(kind="Uncorrected", label="DIMM_B2")
    health = host.reboot()
    assert ("DIMM_B2" in health.reason, health.part) == (True, "DIMM_B2")


def test_an_old_record_explains_no_new_crash_but_a_new_one_of_its_name_does(host):
    host.dump()
    host.log.records.append("a watchdog reset")
    host.reboot()
    assert host.reboot().crash.causes == ()
    host.dump()
    host.reboot()
    assert host.codes == ["cause_logged", "nothing_logged", "cause_logged"]


def test_a_record_from_before_the_first_start_explains_nothing(host):
    host.dump()
    (host.root / "state").unlink()
    host.start()
    assert host.reboot().crash.causes == ()


def test_an_old_record_that_is_archived_only_now_explains_nothing(host):
    os.utime(host.dump(), (1e9, 1e9))
    assert host.reboot().crash.causes == ()


def test_a_panic_in_the_second_of_the_services_start_is_named(host):
    host.time += 0.7
    host.start()
    os.utime(host.dump(), (int(host.time), int(host.time)))
    assert "Fatal machine check" in host.reboot().reason


def test_a_late_source_is_awaited_across_a_restart(host):
    host.log.records.append("a CPU's internal error")
    host.log.down = True
    waiting = host.reboot().reason
    host.start()
    assert host.codes == []
    host.log.down = False
    reason = host.poll(after=600).reason
    assert reason == f"{waiting.rpartition(': ')[0]}: a CPU's internal error"
    assert host.codes == ["cause_logged"]


def test_a_source_that_never_answers_does_not_pass_for_an_empty_log(host):
    host.log.down = True
    host.reboot()
    host.poll(after=CRASH_WINDOW)
    host.log.records.append("a later event")
    host.log.down = False
    assert (host.poll().crash.causes, host.codes) == ((), ["log_unread"])


@pytest.mark.parametrize("awaited", [False, True])
def test_an_error_after_the_boot_is_no_cause(host, awaited):
    host.log.down = awaited
    host.reboot()
    host.ras.memory(kind="Uncorrected")
    assert host.poll().crash.causes == ()


@pytest.mark.parametrize("facts", [{"cleanly": True}, {"tested": lambda: True}])
def test_a_planned_reboot_has_no_cause(host, facts):
    host.dump()
    health = host.reboot(**facts)
    assert (health.state, health.crash, host.codes) == (State.RELIABLE, None, [])


def test_an_unavailable_host_keeps_its_reason_and_names_only_its_last_crash(host):
    for _ in range(2):
        host.log.errors = [ErrorCount(Component.MEMORY, Severity.UNCORRECTED, 1)]
        before = host.poll(after=RULES.bin_width)
    for cause in ("the first event", "the second event"):
        host.log.records.append(cause)
        after = host.reboot()
    assert (after.state, "the first event" in after.reason) == (
        State.UNAVAILABLE,
        False,
    )
    assert after.reason.startswith(before.reason)
    assert after.reason.endswith("the second event")


def test_a_dump_that_cannot_be_read_is_named_by_its_folder(host):
    # Nobody can read a folder as a file, while root ignores a file's mode.
    (path := host.root / pstore.ARCHIVE / "7/dmesg-erst-7").mkdir(parents=True)
    os.utime(path, (host.time, host.time))
    assert str(path.parent) in host.reboot().reason


def test_an_oops_that_the_host_has_survived_is_no_cause(host):
    host.dump("Oops#1 Part1\n<4>[ 7.1] general protection fault\n")
    assert host.reboot().crash.causes == ()


def test_only_a_source_with_a_log_is_awaited(tmp_path):
    (archive := tmp_path / pstore.ARCHIVE).mkdir(parents=True)
    (archive / "dmesg-1").symlink_to("dmesg-1")
    settings = SourceSettings(("dimms",), tmp_path / "sys", 60)
    sources = [DimmSource(settings), pstore.PstoreSource(settings)]
    result = Reader(sources, {}, rebooted=True, timeout=60).read(0, wait_for_all=True)
    assert (len(result.faults), result.unanswered) == (2, ("pstore",))
