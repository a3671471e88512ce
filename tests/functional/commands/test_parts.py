"""The technician's list names each bad part, also while its host is down."""

from nova_uniserver.demo.waiting import wait_until
from tests.functional.commands.test_fleet import calls, rows
from tests.functional.commands.test_on_host import on
from tests.functional.machine import Machine
from tests.unit.sources.disks import Disks, case
from tests.unit.sources.sysfs import Sysfs


def test_a_dimm_and_two_disks_are_listed_until_they_are_repaired(open_cluster):
    cluster = open_cluster(1)
    assert rows(cluster, "part", "list") == []
    few = calls(cluster, "part", "list")
    sysfs, disks = Sysfs(cluster.directory / "bad"), Disks(cluster.directory)
    sysfs.dimm("DIMM_A1", 0)
    disks.answer("sda", case("nvme-hot"), 8)
    disks.answer("sdb", case("failed"), 24)
    machine = Machine("bad")
    machine.has_error_call = False
    options = {
        "uniserver_sources": {
            "enabled": ["edac", "smart"],
            "smartctl_command": " ".join(disks.command),
            "smart_device": ["sda", "sdb"],
            "sysfs_root": str(sysfs.root),
            "smart_interval": 0.2,
        }
    }
    cluster.start(machine, options)
    cluster.rack("rack1", "bad")

    def await_parts(count):
        def look():
            return len(found := rows(cluster, "part", "list")) == count and found

        return wait_until(look, f"{count} parts")

    await_parts(2)
    for name in ("dimm0/dimm_ce_count", "ce_count"):
        sysfs.write(f"mc/mc0/{name}", 500)
    disk, dimm, hot = found = await_parts(3)
    assert [(e["host"], e["rack"], e["component"], e["status"]) for e in found] == [
        ("bad", "rack1", "disk", "failing"),
        ("bad", "rack1", "memory", "failing"),
        ("bad", "rack1", "disk", "warning"),
    ]
    assert "CASE0001" in disk["part"]
    assert disk["evidence"][0].startswith("disk_failing")
    assert hot["evidence"][0].startswith("hot")
    assert (dimm["part"], dimm["evidence"][0].split()[-1]) == ("DIMM_A1", "500")
    assert calls(cluster, "part", "list") == few

    cluster.stop(machine, cleanly=False)
    assert rows(cluster, "part", "list") == found
    cluster.start(machine, options)
    cluster.await_polls("bad")
    assert await_parts(3) == found
    on(cluster, "bad", "reset")
    assert await_parts(2) == [disk, hot]
