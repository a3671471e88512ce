"""The page retirer, on a folder that stands in for the host's root."""

import errno
import os
import threading
import time

import pytest

from nova_uniserver import clock, conf
from nova_uniserver.compute.health import gauges, pages
from nova_uniserver.compute.health.soft_offline import SoftOffline
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.executor import Executor

OFFLINE = "sys/devices/system/memory/soft_offline_page"
POOL = "sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages"
RASDAEMON = {"proc/7/comm": "rasdaemon\n", "usr/sbin/rasdaemon": "PAGE_CE_ACTION"}
ROWS = RASDAEMON | {"usr/sbin/rasdaemon": "PAGE_CE_ACTION ROW_CE_ACTION"}
UNIT, MCELOG = "etc/default/rasdaemon", "etc/mcelog/mcelog.conf"
US, NOW = "nova-uniserver", 1.7e9


class Host:
    def __init__(self, root, files=None, *, dry_run=False, stand_back=True):
        self.root, self.written, self.answers = root, [], []
        self.put({OFFLINE: ""} | (files or {}))
        kernel = SoftOffline(SourceSettings((), root / "sys", 1), self.write)
        self.retirer = pages.PageRetirer(
            Executor("Host a", dry_run), kernel, 64, stand_back
        )
        self.settings = conf.health.settings(conf.load([]))
        self.health = judgement.start(None, NOW, self.settings)

    def put(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def write(self, path, text):
        self.written.append(text)
        answer = self.answers.pop(0) if self.answers else None
        if isinstance(answer, int):
            raise OSError(answer, os.strerror(answer))
        (answer or path.write_text)(text)

    def poll(self, *errors):
        rules = self.retirer.rules(self.settings)
        self.retirer.note_errors(errors)
        health = judgement.observe(self.health, errors, NOW, rules)
        self.health, _ = self.retirer.settle(health, NOW, rules)

    def suffer(self, *errors):
        self.poll(*errors)
        self.retirer.run()
        self.poll()

    def counts(self):
        found, _ = gauges.of_host("a", self.health, self.retirer)
        return {status: n for (_, status), n in found.values.items() if n}


def error(severity=Severity.CORRECTED):
    return ErrorCount(Component.MEMORY, severity, 2, "DIMM_A1", Place(address=0x5040))


@pytest.fixture
def skip(monkeypatch):
    skipped = []
    monkeypatch.setattr(clock, "monotonic", lambda: time.monotonic() + sum(skipped))
    return skipped.append


@pytest.fixture
def told():
    found = []
    with events.listening(lambda event: found.append((event.kind, event.reason))):
        yield found


def test_a_page_that_is_busy_for_a_moment_is_retired_once(tmp_path, skip, told):
    host = Host(tmp_path)
    host.answers = [errno.EBUSY, errno.EIO]
    host.suffer(error())
    assert host.counts() == {"waiting": 1}
    for _ in range(5):
        skip(pages.PAUSE)
        host.suffer(error())
    assert (host.written, host.counts()) == (["0x5000"] * 3, {"retired": 1})
    assert (host.health.state, told) == (State.RELIABLE, [("retired", "faulty_page")])


@pytest.mark.parametrize(
    ("code", "attempts"),
    [(errno.EBUSY, pages.ATTEMPTS), (errno.ENXIO, 1), (errno.EOPNOTSUPP, 1)],
)
def test_a_refusal_counts_and_is_tried_again(tmp_path, skip, told, code, attempts):
    host = Host(tmp_path)
    host.answers = [code] * (attempts + 1)
    for _ in range(pages.ATTEMPTS + 2):
        host.suffer(error())
        skip(pages.PAUSE)
    assert (len(host.written), host.counts()) == (attempts, {"refused": 1})
    assert host.health.cause is Cause.PAGE_IN_USE
    for _ in range(2):
        skip(pages.INTERVAL)
        host.suffer()
    assert not host.health.faults.pages[0].refused
    assert told == [("refused", "page_refused"), ("retired", "faulty_page")]


def test_a_write_that_hangs_stops_no_poll_and_counts_as_a_refusal(tmp_path, skip):
    host, began, end = Host(tmp_path), threading.Event(), threading.Event()
    host.answers = [lambda _: (began.set(), end.wait())]
    host.poll(error())
    (thread := threading.Thread(target=host.retirer.run, daemon=True)).start()
    began.wait()
    host.poll()
    assert host.health.state is State.RELIABLE
    skip(pages.WRITE_TIMEOUT)
    host.poll()
    assert host.health.cause is Cause.PAGE_IN_USE
    end.set()
    thread.join()
    assert host.counts() == {"retired": 1}


@pytest.mark.parametrize("severity", [Severity.DEFERRED, Severity.UNCORRECTED])
def test_a_page_that_has_lost_data_is_not_copied(tmp_path, severity):
    host = Host(tmp_path)
    host.suffer(error(severity))
    host.suffer(error())
    assert (host.written, host.counts()) == ([], {"waiting": 1})


@pytest.mark.parametrize(
    ("component", "attempts"), [(Component.MEMORY, 1), (Component.DISK, 2)]
)
def test_a_refused_page_is_not_copied_after_data_was_lost_at_an_unknown_address(
    tmp_path, skip, component, attempts
):
    host = Host(tmp_path)
    host.answers = [errno.ENXIO]
    host.suffer(error())
    skip(pages.INTERVAL)
    host.suffer(ErrorCount(component, Severity.UNCORRECTED, 1))
    assert len(host.written) == attempts


def test_no_page_of_a_storm_of_lost_data_is_copied(tmp_path):
    host, kinds = Host(tmp_path), (Severity.DEFERRED, Severity.UNCORRECTED)
    for poll in range(4):
        places = (Place(address=(poll * 512 + n) * 4096) for n in range(512))
        host.suffer(
            *(
                ErrorCount(Component.MEMORY, kinds[n % 2], 1, "", place)
                for n, place in enumerate(places)
            )
        )
    assert (host.written, host.counts()) == ([], {"waiting": 64})
    assert len(host.retirer.poisoned) <= 64 + 256 + 512


def test_a_dry_run_reports_a_page_and_takes_none_for_retired(tmp_path, told):
    host = Host(tmp_path, dry_run=True)
    for _ in range(2):
        host.suffer(error())
    assert (host.written, host.health.faults.pages) == ([], ())
    assert told == [("dry_run", "faulty_page")]


@pytest.mark.parametrize("refilled", [True, False])
def test_a_dissolved_huge_page_is_replaced_or_reported(tmp_path, told, refilled):
    host = Host(tmp_path, {POOL: "512\n"})
    host.answers = [lambda _: host.put({POOL: "511\n"}), None if refilled else str]
    host.suffer(error())
    assert (host.written, host.counts()) == (["0x5000", "512"], {"retired": 1})
    assert (("fault", "huge_page_lost") in told) != refilled


@pytest.mark.parametrize(
    ("files", "retirer"),
    [
        ({"proc/sys/kernel/osrelease": "5.14.0-427.el9.x86_64\n"}, US),
        ({"proc/sys/kernel/osrelease": "5.4.0-90-generic\n"}, "nobody"),
        ({"proc/sys/vm/enable_soft_offline": "0\n"}, "nobody"),
        ({"sys/kernel/debug/ras/cec/array": ""}, "the kernel's RAS_CEC"),
        (RASDAEMON, "rasdaemon"),
        (RASDAEMON | {"proc/7/comm": "sshd\n"}, US),
        (RASDAEMON | {"usr/sbin/rasdaemon": "built without it"}, US),
        (RASDAEMON | {UNIT: '#PAGE_CE_ACTION="off"\n'}, "rasdaemon"),
        (RASDAEMON | {UNIT: '\ufeffPAGE_CE_ACTION="Account"\r\n'}, US),
        (RASDAEMON | {UNIT: "PAGE_CE_ACTION=soft\n PAGE_CE_ACTION = off"}, US),
        (RASDAEMON | {UNIT: "PAGE_CE_ACTION=off\nROW_CE_ACTION=soft"}, US),
        (ROWS | {UNIT: "PAGE_CE_ACTION=off\nROW_CE_ACTION=soft"}, "rasdaemon"),
        ({"proc/7/comm": "mcelog\n"}, US),
        ({MCELOG: "[page]\nmemory-ce-action = soft\n"}, US),
        (
            {
                "proc/7/comm": "mcelog\n",
                MCELOG: "daemon = yes\n[page]\r\n  memory-ce-action = soft # default\n",
            },
            "mcelog",
        ),
    ],
)
def test_only_one_program_retires_pages(tmp_path, files, retirer):
    host = Host(tmp_path, files)
    host.suffer(error())
    assert host.retirer.retirer.partition(",")[0] == retirer
    assert len(host.written) == len(host.health.faults.pages) == (retirer == US)


def test_it_takes_over_when_rasdaemon_stops(tmp_path, skip):
    host = Host(tmp_path, RASDAEMON)
    (tmp_path / "proc/7/comm").unlink()
    skip(pages.INTERVAL)
    host.suffer()
    host.suffer(error())
    assert host.written == ["0x5000"]


def test_an_operator_can_have_it_retire_beside_rasdaemon(tmp_path):
    host = Host(tmp_path, RASDAEMON, stand_back=False)
    host.suffer(error())
    assert host.written == ["0x5000"]
