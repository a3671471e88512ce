"""fence status reads real agents, and needs no cloud."""

import pytest

from tests import command
from tests.fence_devices import EATON, Bmc, Pdu, section


@pytest.fixture
def status(tmp_path):
    def run(sections, *hosts):
        (devices := tmp_path / "devices").write_text("".join(sections))
        config = tmp_path / "nova.conf"
        config.write_text(f"[uniserver_fencing]\ndevices_file = {devices}\n")
        return command.run("fence", "status", "--config-file", config, *hosts)

    return run


def test_a_host_is_off_only_if_a_whole_level_is_and_nothing_reads_on(status, tmp_path):
    with Pdu(EATON) as pdu, Bmc(tmp_path) as bmc:
        pdu.power.update(dict.fromkeys([1, 3, 4, 5, 6], False))
        done = status(
            [
                pdu.section("one-supply pdu", "1,2"),
                bmc.section("dead-bmc bmc", "9"),
                pdu.section("dead-bmc pdu", "3,4"),
                pdu.section("half-known pdu", "5,99"),
                bmc.section("contradicted bmc"),
                pdu.section("contradicted pdu", 6),
                section("unswitched dump", "fence_kdump"),
            ]
        )
        assert not pdu.switched + bmc.switched
    assert done.status == 0
    assert {row["host"]: row["power"] for row in done.result} == {
        "one-supply": "on",
        "dead-bmc": "off",
        "half-known": "unknown",
        "contradicted": "on",
        "unswitched": "unknown",
    }
    assert done.result[0]["devices"] == {"pdu:1": "off", "pdu:2": "on"}
    assert done.result[1]["devices"]["bmc"].startswith("unknown (")
    assert "hunter2" not in done.stdout


def test_only_the_named_hosts_are_read(status):
    sections = [section("node1 bmc", "true"), section("node2 bmc", "false")]
    assert status(sections, "Node1").result == [
        {"host": "Node1", "power": "on", "devices": {"bmc": "on"}}
    ]
    done = status(sections, "nod1")
    assert done.status == 1
    assert "did you mean 'node1'?" in done.messages[0]


def test_it_needs_a_file_of_devices(tmp_path):
    (config := tmp_path / "nova.conf").touch()
    done = command.run("fence", "status", "--config-file", config)
    assert done.status == 1
    assert "devices_file is not set" in done.messages[0]
