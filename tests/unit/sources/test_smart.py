import pytest

from nova_uniserver.sources import reader, smartctl
from nova_uniserver.sources.smart import SmartSource
from tests import command
from tests.unit.sources.disks import case, said

SDA = "sda (serial S1)"
STANDBY = said("Device is in STANDBY mode, exit(255)"), 255
DEAD = said("Device is in SLEEP mode, exit(255)"), 255
STALE = said("Smartctl open device: /dev/sdb failed: No such device or address"), 2
NO_INQUIRY = said("Smartctl open device: /dev/sdb failed: INQUIRY failed"), 2
IDENTIFY = "Read NVMe Identify Controller failed: NVME_IOCTL_ADMIN_CMD: "
IO_ERROR = said(f"{IDENTIFY}Input/output error"), 2
DENIED = said(f"{IDENTIFY}Permission denied"), 2
SAS, ISCSI = "host0/port-0:1/end_device-0:1", "host5/session2"
VOLUMES = [
    ({"smartctl": {}, "smart_support": {"available": False}}, 4),
    (
        said(
            "Smartctl open device: /dev/sdb failed: DELL or MegaRaid controller, "
            "please try adding '-d megaraid,N'"
        ),
        2,
    ),
]
FAILING = {"disk_failing": True}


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


@pytest.mark.parametrize("at_first_start", [True, False])
@pytest.mark.parametrize(
    ("name", "conditions"),
    [
        ("failed", {**FAILING, "pending_sectors": False}),
        ("nvme-no-spare", {"no_spare": True}),
        ("nvme-degraded", {"disk_failing": True}),
        ("nvme-read-only", {"read_only": True}),
        ("nvme-hot", {"hot": False}),
        ("nvme-worn", {"worn": False}),
    ],
)
def test_a_failed_verdict_is_a_condition_and_no_count(
    disks, name, conditions, at_first_start
):
    answer = case(name)
    disks.disk(serial=answer["serial_number"])
    if at_first_start:
        disks.answer("sda", answer, 8)
    host = disks.host("sda")
    disks.answer("sda", answer, 8)
    assert [host.poll(), host.poll(30 * 86400, rebooted=True)] == [{}, {}]
    assert (host.conditions, host.faults) == (conditions, "")
    disks.disk(serial=answer["serial_number"])
    assert (host.poll(), host.conditions) == ({}, {})


def nvme(**changes):
    answer = case("nvme-worn")
    answer["nvme_smart_health_information_log"] |= changes
    return answer


def ata(*failing, prefailure=True):
    row = {"id": 190, "when_failed": "now", "flags": {"prefailure": prefailure}}
    table = [row | {"name": name, "raw": {"string": "0"}} for name in failing]
    return {"smart_status": {"passed": False}, "ata_smart_attributes": {"table": table}}


def scsi(asc, ascq):
    return {"smart_status": {"passed": False, "scsi": {"asc": asc, "ascq": ascq}}}


@pytest.mark.parametrize(
    ("answer", "conditions"),
    [
        (nvme(media_errors=3), {**FAILING, "worn": False}),
        (nvme(available_spare=40), {**FAILING, "worn": False}),
        (nvme(percentage_used=30), FAILING),
        (
            nvme(critical_warning=10, percentage_used=3),
            {"read_only": True, "hot": False},
        ),
        (nvme(critical_warning=16, percentage_used=3), {"backup_failed": True}),
        (nvme(critical_warning=32, percentage_used=3), FAILING),
        (ata(), FAILING),
        (ata("Airflow_Temperature_Cel", prefailure=False), FAILING),
        (ata("Percent_Lifetime_Remain", prefailure=False), FAILING),
        (ata("Airflow_Temperature_Cel"), {"hot": False}),
        (ata("Percent_Lifetime_Remain"), {"worn": False}),
        (ata("Temperature_Celsius", "Spin_Retry_Count"), {**FAILING, "hot": False}),
        (scsi(0x0B, 0x01), {"hot": False}),
        (scsi(0x0B, 0x04), {"disk_warning": False}),
        (scsi(0x5D, 0x73), {"worn": False}),
        (scsi(0x5D, 0x10), FAILING),
    ],
)
def test_only_heat_wear_and_warnings_excuse_a_failed_verdict(disks, answer, conditions):
    disks.answer("sda", answer, 8)
    assert disks.host("sda").conditions == conditions


@pytest.mark.parametrize(
    "attribute", [(197, "Current_Pending_Sector"), (198, "Offline_Uncorrectable")]
)
def test_a_count_that_goes_up_and_down_does_not_add_up(disks, attribute):
    disks.ata((*attribute, "0"))
    host, total = disks.host("sda"), 0
    for count in [1, 0] * 5:
        disks.ata((*attribute, str(count)))
        total += sum(host.poll().values())
    assert total == 1


@pytest.mark.parametrize(
    ("number", "name", "severity"),
    [
        (5, "Retried_Blk_Ct", "corrected"),
        (170, "Grown_Bad_Blocks", "corrected"),
        (187, "Reported_UE_Counts", "uncorrected"),
        (197, "Read_Failure_Blk_Ct", "deferred"),
        (198, "Offline_UErr_Media_Scan", "uncorrected"),
        (197, "Not_In_Use", None),
        (198, "Read_Sectors_Tot_Ct", None),
        (170, "Initial_Bad_Block_Count", None),
    ],
)
def test_other_vendors_names_for_the_same_thing_count(disks, number, name, severity):
    disks.ata((number, name, "4"))
    host = disks.host("sda")
    disks.ata((number, name, "6"))
    assert host.poll() == ({f"disk {severity} {SDA}": 2} if severity else {})


def test_a_released_cursor_brings_true_news_only_and_revives_no_disk(disks):
    disks.ata(
        (5, "Reallocated_Sector_Ct", "3"),
        (187, "Reported_UE_Counts", "90"),
        (198, "Offline_Uncorrectable", "0"),
    )
    disks.answer("sdb", *STANDBY)
    host = disks.host("sda", "sdb")
    host.cursors = {
        "smart": {
            "S1": {"corrected": 1, "uncorrected": 0, "failing": False},
            "S2": {"failing": True},
        }
    }
    assert (host.poll(), host.conditions) == ({f"disk corrected {SDA}": 2}, {})


@pytest.mark.parametrize(
    "answer",
    [
        STANDBY,
        DEAD,
        ("", 1),
        VOLUMES[0],
        ({"serial_number": "S1", "scsi_grown_defect_list": 0}, 4),
    ],
)
def test_a_failing_disk_without_a_new_verdict_stays_failing(disks, answer):
    disks.disk(passed=False)
    disks.disk("sdb", "S2")
    host = disks.host("sda", "sdb")
    disks.answer("sda", *answer)
    host.poll(rebooted=True)
    assert host.conditions == FAILING


def test_a_failing_disk_that_sleeps_under_another_name_stays_failing(disks):
    disks.disk(passed=False)
    disks.disk("sdb", "S2")
    host = disks.host("sda", "sdb")
    disks.disk("sda", "S2")
    disks.answer("sdb", *STANDBY)
    for _ in range(2):
        host.poll(rebooted=True)
        assert host.conditions == FAILING


@pytest.mark.parametrize("other", [STANDBY, DEAD, STALE, VOLUMES[0]])
@pytest.mark.parametrize("name", ["sda", "sdc"])
@pytest.mark.parametrize("polls_between", [0, 2])
def test_a_new_disk_ends_the_condition_whatever_the_others_do(
    disks, other, name, polls_between
):
    disks.scan("sda", "sdb")
    disks.disk(passed=False, scsi_grown_defect_list=9)
    disks.answer("sdb", *other)
    host = disks.host()
    disks.scan("sdb")
    for _ in range(polls_between):
        host.poll()
        assert host.conditions == FAILING
    disks.scan(name, "sdb")
    disks.disk(name, "S3")
    assert (host.poll(), host.conditions) == ({}, {})


def test_a_failing_disk_that_drops_off_is_not_repaired_by_other_disks(disks):
    disks.scan("sda", "sdb", "sdc", "sdd")
    disks.disk(passed=False)
    disks.disk("sdb", "S2")
    disks.answer("sdc", *STANDBY)
    disks.disk("sdd", "S4")
    host, seen = disks.host(), []

    def poll(*names):
        disks.scan(*names)
        host.poll(rebooted=True)
        seen.append(host.conditions)

    poll("sdb", "sdc")
    # One disk wakes for the first time, one returns, and a tenant's volume comes.
    disks.disk("sdc", "S3")
    disks.disk("sde", "LUN")
    attach(disks, "sde", ISCSI)
    poll("sdb", "sdc", "sdd", "sde")
    disks.disk("sda", "S2")
    poll("sda", "sdc", "sdd")
    assert seen == [FAILING] * 3
    assert SDA in host.faults
    sources = reader.linux_sources(host.settings)
    service = reader.Reader(sources, host.cursors, rebooted=False, timeout=60)
    service.reset_baselines()
    assert (service.read(0).conditions, service.read(1).faults) == ((), ())


def test_a_new_disk_replaces_one_failing_disk_and_none_that_is_still_there(disks):
    disks.scan("sda", "sdb", "sdc")
    for name in ("sda", "sdb", "sdc"):
        disks.disk(name, name, passed=False)
    host = disks.host()
    disks.answer("sda", *STANDBY)
    disks.disk("sdd", "S4")
    disks.scan("sda", "sdd")
    host.poll()
    assert [each.part[:3] for each in host.result.conditions] == ["sda", "sdc"]


def test_a_sound_disk_may_be_removed(disks):
    disks.scan("sda", "sdb")
    disks.disk()
    disks.answer("sdb", case("nvme-worn"), 8)
    host = disks.host()
    disks.scan("sda")
    assert (host.poll(), host.poll(), host.conditions, host.faults) == ({}, {}, {}, "")


def attach(disks, name, parents, **files):
    """Lay out the device's folder in sysfs."""
    (folder := disks.root / "devices" / parents / name).mkdir(parents=True)
    for file, text in files.items():
        (folder / file).write_text(f"{text}\n")
    nvme = name.startswith("nvme")
    link = disks.root / (f"class/nvme/{name}" if nvme else f"block/{name}/device")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("name", "parents", "files", "answer", "dead_if"),
    [
        ("nvme0", "pci", {"transport": "pcie"}, IO_ERROR, "always"),
        ("nvme0", "pci", {"state": "dead"}, STALE, "always"),
        ("nvme0", "pci", {"state": "live"}, DENIED, "never"),
        ("nvme0", "ctl", {"transport": "tcp"}, IO_ERROR, "never"),
        ("sdb", "ata2/host1", {}, DEAD, "always"),
        ("sdb", "ata2/host1", {}, ("", 1), "never"),
        ("sdb", "usb1/host1", {}, DEAD, "known"),
        ("sdb", SAS, {}, NO_INQUIRY, "known"),
        ("sdb", SAS, {}, ({"smartctl": {}}, 2), "known"),
        ("sdb", SAS, {"state": "offline"}, STALE, "known"),
        ("sdb", SAS, {}, STALE, "never"),
        ("sdb", SAS, {}, ({"serial_number": "S2"}, 2), "never"),
        ("sdb", SAS, {}, VOLUMES[0], "never"),
        ("sdb", ISCSI, {"state": "offline"}, NO_INQUIRY, "never"),
        ("sdb", "host3/rport-3:0-1", {}, NO_INQUIRY, "never"),
    ],
)
def test_silence_is_a_condition_only_if_it_must_be_a_local_disks(
    disks, name, parents, files, answer, dead_if, known
):
    attach(disks, name, parents, **files)
    disks.scan("sda", name)
    disks.disk()
    disks.disk(name, "S2")
    if not known:
        disks.answer(name, *answer)
    host = disks.host()
    assert host.conditions == {}
    disks.answer(name, *answer)
    host.poll()
    host.poll()
    dead = dead_if == "always" or (dead_if == "known" and known)
    assert host.conditions == ({"no_answer": True} if dead else {})


def test_a_dead_disk_stays_one_condition_under_any_name_until_it_is_replaced(disks):
    for name in ("sda", "sdb"):
        attach(disks, name, "ata1/host0")
    disks.scan("sda", "sdb")
    disks.disk()
    disks.answer("sdb", *DEAD)
    host = disks.host()
    host.poll()
    disks.disk("sdb")
    disks.answer("sda", *DEAD)
    for names in (["sda", "sdb"], ["sda", "sdb"], ["sdb"]):
        disks.scan(*names)
        host.poll(rebooted=True)
        assert [each.code for each in host.result.conditions] == ["no_answer"]
    disks.scan("sda", "sdb")
    disks.disk("sda", "S2")
    assert (host.poll(), host.conditions, host.faults) == ({}, {}, "")


def test_conditions_outlast_a_broken_smartctl_until_a_reset(disks):
    disks.scan("sda")
    disks.disk(passed=False)
    host = disks.host()
    disks.answer("--scan", "", 1)
    host.poll(rebooted=True)
    assert host.conditions == FAILING
    sources = reader.linux_sources(host.settings)
    service = reader.Reader(sources, host.cursors, rebooted=False, timeout=60)
    assert service.read(0).conditions
    service.reset_baselines()
    assert not service.read(1).conditions


def test_a_reset_reads_the_disks_at_once_and_a_failing_one_stays_failing(disks):
    disks.disk(passed=False)
    sources = reader.linux_sources(disks.host("sda").settings)
    service = reader.Reader(sources, {}, rebooted=False, timeout=60)
    assert service.read(0).conditions == service.read(1).conditions != ()
    service.reset_baselines()
    assert service.read(2).conditions
    disks.disk(serial="S2")
    service.reset_baselines()
    assert not service.read(3).conditions


@pytest.mark.parametrize("answer", [DEAD, ({"smartctl": {}}, 255)])
def test_a_dead_disk_is_not_taken_for_one_that_sleeps(disks, answer):
    disks.disk()
    host = disks.host("sda")
    disks.answer("sda", *answer)
    host.poll()
    assert host.faults.startswith("smart: smartctl sda: ")


def test_a_disk_that_has_stopped_answering_is_failing_until_it_answers(disks):
    disks.disk()
    disks.answer("sdb", *DEAD)
    host, seen = disks.host("sda", "sdb"), []
    disks.answer("sda", *DEAD)
    for _ in range(2):
        host.poll()
        seen.append(host.conditions)
    disks.disk()
    host.poll()
    assert [*seen, host.conditions] == [{}, {"no_answer": True}, {}]


@pytest.mark.parametrize(
    ("other", "status"), [(VOLUMES[0], 0), (VOLUMES[1], 0), (DEAD, 1)]
)
def test_one_device_without_data_hides_no_other_disk(disks, sysfs, other, status):
    sysfs.controller()
    disks.scan("sdb", "sda")
    disks.disk(scsi_grown_defect_list=7)
    disks.answer("sdb", *other)
    done = command.run("errors", "--smart", "--config-file", disks.config(sysfs.root))
    assert [r["count"] for r in done.result if r["source"] == "smart"] == [7]
    assert (done.status, bool(disks.host().faults)) == (status, bool(status))


def test_the_errors_command_names_a_failing_disk(disks, sysfs):
    disks.scan("sda")
    disks.disk(passed=False)
    done = command.run("errors", "--smart", "--config-file", disks.config(sysfs.root))
    assert any(SDA in each for each in done.messages)
    assert done.status == 0


def test_a_disk_is_known_by_its_serial_and_may_sleep(disks):
    disks.disk(scsi_grown_defect_list=1)
    disks.disk("sdb", "S2", scsi_grown_defect_list=500)
    host = disks.host("sda", "sdb")
    disks.disk("sda", "S2", scsi_grown_defect_list=500)
    disks.answer("sdb", *STANDBY)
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


@pytest.mark.parametrize(
    ("old", "new", "replaced"),
    [("S1", "S2", (SDA,)), ("S1", "", ()), ("", "S1", ())],
)
def test_only_two_serial_numbers_prove_a_replacement(disks, old, new, replaced):
    disks.disk(serial=old)
    host = disks.host("sda")
    disks.disk(serial=new)
    host.poll()
    assert host.result.replaced == replaced


def test_a_disk_that_may_sleep_under_another_name_has_not_been_replaced(disks):
    disks.scan("sda")
    disks.disk()
    host = disks.host()
    disks.scan("sda", "sdb")
    disks.disk(serial="S2")
    disks.answer("sdb", *STANDBY)
    host.poll()
    assert host.result.replaced == ()


def test_a_renamed_disk_is_replaced_under_each_of_its_names(disks):
    disks.scan("sda")
    disks.disk(passed=False)
    host = disks.host()
    disks.scan("sdb")
    for serial in ("S1", "S2"):
        disks.disk("sdb", serial, passed=serial == "S2")
        host.poll()
    assert host.result.replaced == (SDA, "sdb (serial S1)")


@pytest.mark.parametrize(("names", "codes"), [(["sda"], ["no_answer"]), ([], [])])
def test_a_reset_forgets_a_dead_disk_only_if_it_is_gone(disks, names, codes):
    disks.scan("sda", "sdb")
    disks.disk()
    disks.disk("sdb", "S2")
    host = disks.host()
    disks.answer("sda", *DEAD)
    host.poll()
    source = SmartSource(host.settings)
    assert source.read(host.cursors["smart"], 0).conditions
    disks.scan(*names, "sdb")
    assert [each.code for each in source.read(None, 1).conditions] == codes
