import json

import pytest

from nova_uniserver.sources import smartctl
from nova_uniserver.sources.smart import SmartSource
from tests.unit.sources.polling import Host

# Prints the file named for its last argument, and exits with the number beside it.
SMARTCTL = """
for last; do :; done
cd "$0" && echo >>calls && cat "./$last"
exit "$(cat "./$last.status")"
"""
SDA = "sda (serial S1)"


class Disks:
    def __init__(self, root):
        self.root, self.command = root, ["sh", "-c", SMARTCTL, str(root)]

    def answer(self, name, text, status=0):
        (self.root / name).write_text(
            text if isinstance(text, str) else json.dumps(text)
        )
        (self.root / f"{name}.status").write_text(str(status))

    def disk(self, name="sda", serial="S1", passed=True, status=0, **more):
        head = {
            "smartctl": {},
            "serial_number": serial,
            "smart_status": {"passed": passed},
        }
        self.answer(name, head | more, status)

    def ata(self, *rows, **more):
        table = [{"id": i, "name": n, "raw": {"string": raw}} for i, n, raw in rows]
        self.disk(ata_smart_attributes={"table": table}, **more)

    def host(self, *names):
        devices = [[each] for each in names]
        return Host(
            self.root, "smart", smartctl_command=self.command, smart_devices=devices
        )


@pytest.fixture
def disks(tmp_path):
    return Disks(tmp_path)


def test_ata_counts_only_the_attributes_that_mean_errors(disks):
    def show(n):
        disks.ata(
            (1, "Raw_Read_Error_Rate", f"{n * 1000}"),
            (5, "Reallocated_Sector_Ct", f"{8 + 2 * n} ({n * 77} 3)"),
            (187, "Reported_Uncorrect", f"{(n + 1 << 32) + n}"),
            (197, "Current_Pending_Sector", f"{3 * n}"),
            (198, "Host_Reads_GiB", f"{500 * n}"),
            status=32 | 64,
        )

    show(0)
    host = disks.host("sda")
    show(1)
    assert host.poll(rebooted=True) == {
        f"disk corrected {SDA}": 2,
        f"disk uncorrected {SDA}": 1,
        f"disk deferred {SDA}": 3,
    }
    show(0)
    assert (host.poll(), host.faults) == ({}, "")


@pytest.mark.parametrize(
    ("facts", "severity"),
    [
        (lambda n: {"nvme_smart_health_information_log": {"media_errors": n}}, "un"),
        (lambda n: {"scsi_grown_defect_list": n}, ""),
        (
            lambda n: {
                "scsi_error_counter_log": {"read": {"total_uncorrected_errors": n}}
            },
            "un",
        ),
    ],
)
def test_nvme_and_scsi(disks, facts, severity):
    disks.disk(**facts(40))
    host = disks.host("sda")
    disks.disk(**facts(42))
    assert host.poll() == {f"disk {severity}corrected {SDA}": 2}


def test_a_failed_verdict_is_one_uncorrected_error(disks):
    disks.disk()
    host = disks.host("sda")
    disks.disk(passed=False, status=8)
    assert [host.poll(), host.poll()] == [{f"disk uncorrected {SDA}": 1}, {}]
    assert f"{SDA} says that it is failing" in host.faults


def test_a_disk_is_known_by_its_serial_and_may_sleep(disks):
    disks.disk(scsi_grown_defect_list=1)
    disks.disk("sdb", "S2", scsi_grown_defect_list=500)
    host = disks.host("sda", "sdb")
    disks.disk("sda", "S2", scsi_grown_defect_list=500)
    disks.answer("sdb", {"smartctl": {}}, 255)
    assert (host.poll(), host.faults) == ({}, "")


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("", 0, "its output is empty"),
        ('{"smartctl": {"vers', 0, "cut short"),
        ("[]", 0, "is not JSON"),
        (
            {"smartctl": {"messages": [{"string": "No such device"}]}},
            2,
            "No such device",
        ),
        ({"smartctl": {}}, 4, "it has no SMART data"),
        ({"ata_smart_attributes": {"table": [{}]}}, 0, "not understood"),
    ],
)
def test_a_bad_answer_says_why_and_loses_nothing(disks, text, status, cause):
    disks.disk(scsi_grown_defect_list=1)
    host = disks.host("sda")
    disks.answer("sda", text, status)
    assert (host.poll(), host.blind) == ({}, True)
    assert host.faults.startswith("smart: smartctl sda: ")
    assert cause in host.faults
    disks.disk(scsi_grown_defect_list=3)
    assert host.poll() == {f"disk corrected {SDA}": 2}


def test_the_scan_finds_the_disks_and_they_are_asked_rarely(disks):
    disks.answer(
        "--scan",
        {
            "devices": [
                {"name": "sda", "type": "scsi"},
                {"name": "bus", "type": "megaraid,3"},
            ]
        },
    )
    disks.disk("sda")
    disks.disk("megaraid,3", "S2")
    host = disks.host()
    assert set(host.cursors["smart"]) == {"S1", "S2"}
    source = SmartSource(host.settings)
    (disks.root / "calls").unlink()
    for now in (0, 10, 3599, 3600):
        source.read(host.cursors["smart"], now)
    assert (disks.root / "calls").read_text() == "\n" * 6


def test_a_hung_smartctl_is_killed(disks, monkeypatch):
    monkeypatch.setattr(smartctl, "TIMEOUT", 0.05)
    disks.command = ["sh", "-c", "sleep 600"]
    assert "no answer within 0.05 s" in disks.host("sda").faults
