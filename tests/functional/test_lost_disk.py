"""A failing disk that drops off the bus has not been repaired."""

from nova_uniserver.demo.waiting import wait_until
from tests.functional.commands.test_on_host import on
from tests.functional.test_conditions import start
from tests.unit.sources.disks import Disks, case, said


def test_a_failing_disk_that_is_gone_counts_until_a_reset(site, tmp_path):
    disks = Disks(tmp_path)
    disks.answer("sda", case("failed"), 24)
    start(site, disks)
    disks.answer("sda", said("Smartctl open device: sda failed: No such device"), 2)

    def explained():
        return on(site, "a", "explain").result

    wait_until(lambda: "No such device" in str(explained()), "the fault")
    assert explained()["state"] == "unreliable"
    on(site, "a", "reset")
    site.await_state("a", "reliable")
