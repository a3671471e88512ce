"""A guest runs the script of the tenant's page against the lab's metadata service."""

import base64
import contextlib
import json
from pathlib import Path

import pytest
from keystoneauth1.exceptions import Conflict

from tests.lab_ceph.test_preemption import await_eviction, await_restore
from tools.labcloud.ceph_profile import metadata
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.client import HOST
from tools.labcloud.waiting import until

SCRIPT = Path(__file__).parents[2] / "docs/tenant/watch-notices.sh"
#: The guest runs from memory. This is the partition of its root disk.
MOUNT = "mkdir -p /disk && mount -t vfat /dev/vda1 /disk"


def run_in_guest(site, server, script):
    """Start a shell script through the guest agent. It prints to the console."""
    script = f"export PATH=/bin; exec >/dev/ttyS0 2>&1; {script}"
    program = {"path": "/bin/sh", "arg": ["-c", script]}
    request = json.dumps({"execute": "guest-exec", "arguments": program})
    host = site.hosts[site.server(server.id)[HOST]]
    host.run(["virsh", "qemu-agent-command", "--timeout=30", server.id, request])


def await_line(site, server, start):
    """Return the rest of the line on the guest's console that starts like this."""

    def rest():
        lines = site.consoles.text(server.id).split("\n")[:-1]
        found = (each.removeprefix(start) for each in lines if each.startswith(start))
        return next(found, "").strip()

    return until(rest, f"the guest to print {start!r}", timeout=120)


@pytest.fixture
def metadata_service():
    with metadata.serving():
        yield


@pytest.mark.core
def test_a_guest_saves_a_file_on_its_notice_and_has_it_after_its_restore(
    site, metadata_service
):
    with contextlib.suppress(Conflict):
        site.admin.add_flavor("priority-0-notice", 0, 1, 192)
    specs = {"extra_specs": {"uniserver:notice_seconds": "300"}}
    site.compute("POST", "/flavors/priority-0-notice/os-extra_specs", specs)
    victim = site.boot_one(Kind.RBD_ROOT, "0-notice")
    run_in_guest(
        site,
        victim,
        f"{MOUNT}; echo {base64.b64encode(SCRIPT.read_bytes()).decode()} "
        "| base64 -d >/run/watch-notices.sh; "
        f"METADATA_URL={metadata.URL} LAST_NOTICE=/disk/last sh /run/watch-notices.sh "
        """sh -c 'echo "$NOTICE" >/disk/work && echo "saved $NOTICE"'""",
    )
    for name in site.hosts:
        site.fill(name)
    newcomer = site.request("priority-3")

    notice = await_line(site, victim, "saved ")
    assert notice.startswith("what=shelve why=room_needed ")
    assert notice == site.server(victim.id)["metadata"]["uniserver:notice"]
    # The script syncs the disk, and then records the notice as handled.
    run_in_guest(
        site, victim, "until [ -s /disk/last ]; do sleep 1; done; sync; echo synced yes"
    )
    await_line(site, victim, "synced ")
    assert "shelve" not in site.admin.actions(victim.id)
    ack = {"metadata": {"uniserver:notice": f"ack-{notice.rpartition('=')[2]}"}}
    site.compute("POST", f"/servers/{victim.id}/metadata", ack)
    assert site.await_idle(newcomer)["status"] == "ACTIVE"
    await_eviction(site, [victim])

    site.free(site.destination.name)
    await_restore(site, [victim], site.destination)
    assert site.boots(victim) == 2
    run_in_guest(site, victim, f'{MOUNT}; echo "found $(cat /disk/work)"')
    assert await_line(site, victim, "found ") == notice
    until(lambda: not site.server(victim.id)["metadata"], "the notice to be removed")
    assert "ALERT priority_rules" not in site.recovery_log()
