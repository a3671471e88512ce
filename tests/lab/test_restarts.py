"""What a host remembers, and what it makes of how it went down."""

import subprocess

from tools.labcloud.host import SERVICE
from tools.labcloud.plan import CONTROL_ADDRESS, ROOT


def lab(*arguments):
    subprocess.run([ROOT / "tools/lab", *arguments], check=True)


def test_a_clean_reboot_is_reliable_and_a_pulled_plug_is_not(site):
    site.use("host2")

    lab("stop", "host2")
    lab("start", "host2")
    assert site.state("host2") == "Reliable"

    lab("kill", "host2")
    lab("start", "host2")
    assert site.state("host2") == "Unreliable"
    assert "crash" in site.told("host2", "state")[-1]


def test_a_restarted_service_keeps_its_state(site):
    host = site.use("host2")
    site.restart("host2")
    assert site.state("host2") == "Reliable"

    host.inject()
    site.await_state("host2", "Unreliable")
    for cleanly in (True, False):
        host.stop(SERVICE, cleanly=cleanly)
        # So that it cannot come to the same verdict anew.
        host.values.write_text("")
        host.start_service()
        assert site.state("host2") == "Unreliable"


def test_a_cut_host_reaches_nothing_until_it_is_healed(site):
    def reaches_the_queue():
        connect = ["timeout", "3", "bash", "-c", f": </dev/tcp/{CONTROL_ADDRESS}/5672"]
        return site.hosts["host3"].output(connect) is not None

    lab("cut", "host3")
    reached = reaches_the_queue()
    lab("heal", "host3")

    assert not reached
    assert reaches_the_queue()
