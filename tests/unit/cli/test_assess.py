import dataclasses
import json
import subprocess
import sys

import pytest

from nova_uniserver.compute.health import state_file
from tests import command
from tests.unit.compute.test_state_file import RECORD
from tests.unit.sources.disks import Disks, case
from tests.unit.sources.ras import Ras
from tests.unit.sources.sysfs import Sysfs

WITHOUT_NOVA = (
    "import sys; sys.modules['nova'] = None; "
    "from nova_uniserver.cmd.cli import main; sys.exit(main())"
)


@pytest.fixture
def sysfs(tmp_path):
    sysfs = Sysfs(tmp_path / "sys")
    sysfs.dimm("DIMM_A1", 0)
    return sysfs


@pytest.fixture
def disks(tmp_path):
    disks = Disks(tmp_path)
    disks.scan("sda")
    disks.disk()
    return disks


def assess(*words):
    done = command.run("assess", *words)
    assert (done.status, done.messages) == (0, [])
    return done.result


def about(word, result):
    return [each for each in result["advice"] if word in each]


def test_a_blind_host_without_nova_gets_a_normal_answer(tmp_path):
    words = "assess", "--sysfs-root", tmp_path, "-f", "json"
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_NOVA, *words], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    result = json.loads(done.stdout)
    assert len(about("EDAC", result)) == 1
    assert about("rasdaemon", result)
    assert result | {"advice": []} == {
        "state": "reliable",
        "blind": ["memory", "cpu", "pcie", "disk"],
        "conditions": [],
        "advice": [],
    }


def test_a_sound_host_that_sees_everything_needs_no_advice(sysfs, disks):
    sysfs.cache()
    sysfs.card("0000:3b:00.0", cor=500)
    result = assess("--config-file", disks.config(sysfs.root))
    assert result == {"state": "reliable", "blind": [], "conditions": [], "advice": []}


@pytest.mark.parametrize(
    ("name", "state", "code"),
    [
        ("failed", "unreliable", "disk_failing"),
        ("nvme-no-spare", "unreliable", "no_spare"),
        ("nvme-hot", "reliable", "hot"),
        ("nvme-worn", "reliable", "worn"),
    ],
)
def test_a_disks_condition(sysfs, disks, name, state, code):
    disks.answer("sda", case(name), 8)
    result = assess("--config-file", disks.config(sysfs.root))
    assert result["state"] == state
    assert code in [each["code"] for each in result["conditions"]]
    assert case(name)["serial_number"] in result["advice"][0]


def test_a_slow_disk_is_waited_for(sysfs, disks):
    disks.disk(passed=False, status=8)
    script = disks.root / "answer"
    script.write_text("sleep 0.4\n" + script.read_text())
    config = disks.config(sysfs.root)
    config.write_text(config.read_text() + "timeout = 0.2\n")
    assert assess("--config-file", config)["state"] == "unreliable"


def test_old_counts_change_no_state_and_get_advice_once(sysfs, tmp_path):
    sysfs.dimm("DIMM_A1", 7000)
    (ras := Ras(tmp_path / "ras.db")).memory(7000)
    result = assess("--sysfs-root", sysfs.root, "--rasdaemon-db", ras.path)
    (advice,) = about("DIMM_A1", result)
    assert (result["state"], "7000" in advice) == ("reliable", True)


@pytest.mark.parametrize(
    "sign", ["devices/system/edac/mc/mc0/mc_name", "bus/platform/devices/GHES.0/uevent"]
)
def test_a_firmware_first_host_is_told_what_to_enable(sysfs, sign):
    assert not about("ipmitool", assess("--sysfs-root", sysfs.root))
    (sysfs.root / sign).parent.mkdir(parents=True, exist_ok=True)
    (sysfs.root / sign).write_text("ghes_edac\n")
    assert about("ipmitool", assess("--sysfs-root", sysfs.root))


def test_an_old_uncorrected_error_is_dated_and_changes_no_state(sysfs, tmp_path):
    (ras := Ras(tmp_path / "ras.db")).memory(kind="Uncorrected", label="DIMM_B2")
    result = assess("--sysfs-root", sysfs.root, "--rasdaemon-db", ras.path)
    (advice,) = about("DIMM_B2", result)
    assert (result["state"], "2024-02-01" in advice) == ("reliable", True)


def test_a_source_that_fails_is_named_beside_the_verdict(sysfs, tmp_path):
    result = assess("--sysfs-root", sysfs.root, "--rasdaemon-db", tmp_path / "none.db")
    assert "memory" not in result["blind"]
    assert about("none.db", result)


def test_a_mistyped_root_is_an_error_that_names_the_option(tmp_path):
    done = command.run("assess", "--sysfs-root", tmp_path / "sis")
    assert (done.status, done.stdout) == (1, "")
    assert done.messages[0].startswith("--sysfs-root")


@pytest.mark.parametrize(
    ("host", "damaged"), [("a", False), ("a", True), ("$my_ip", False)]
)
def test_the_state_file_counts_and_is_left_as_it_is(sysfs, tmp_path, host, damaged):
    path, config = state_file.location(tmp_path, "a"), tmp_path / "nova.conf"
    state_file.save(path, dataclasses.replace(RECORD, cursors={}))
    if damaged:
        path.write_text("{half")
    config.write_text(f"[DEFAULT]\nhost = {host}\nstate_path = {tmp_path}\n")

    def files():
        return {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}

    before = files()
    result = assess("--config-file", config, "--sysfs-root", sysfs.root)
    assert (result["state"], files()) == ("unreliable", before)


def test_the_table_fits_a_terminal(sysfs, disks):
    disks.answer("sda", case("failed"), 24)
    done = command.run(
        "assess", "--config-file", disks.config(sysfs.root), form="table"
    )
    assert "CASE0001" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 100
