"""What a host remembers, and what it makes of how it went down."""

import subprocess
import sys

import pytest

from tools.labcloud.host import SERVICE
from tools.labcloud.plan import CONTROL_ADDRESS, ROOT, STORAGE_ADDRESS
from tools.labcloud.waiting import until


def lab(*arguments):
    command = [sys.executable, "-m", "tools.labcloud", *arguments]
    subprocess.run(command, cwd=ROOT, check=True)


def test_a_clean_reboot_is_reliable_and_an_unclean_one_is_not(site):
    site.use("host2")

    lab("reboot", "host2")
    assert site.state("host2") == "Reliable"

    lab("reset", "host2")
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


@pytest.mark.parametrize(
    ("cut", "left"),
    [("cut", set()), ("cut-management", {"storage"}), ("cut-storage", {"queue"})],
)
def test_a_cut_breaks_its_own_paths_until_it_is_healed(site, cut, left):
    targets = {
        "queue": f"{CONTROL_ADDRESS}/5672",
        "storage": f"{STORAGE_ADDRESS}/24007",
    }

    def reaches(target):
        connect = ["timeout", "2", "bash", "-c", f": </dev/tcp/{target}"]
        return site.hosts["host3"].output(connect) is not None

    lab(cut, "host3")
    reached = {name for name, target in targets.items() if reaches(target)}
    lab("heal", "host3")

    assert reached == left
    until(lambda: all(map(reaches, targets.values())), "both paths", timeout=20)
