"""The order by which a parked host shuts down. Its command here only makes a file."""

import pytest

from nova_uniserver.cloud import host_commands, marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.host_commands import Command, Verb
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import BadInput
from tests.functional.releases import CLAIMS


@CLAIMS
def test_only_an_empty_host_shuts_down_and_its_next_boot_is_clean(open_site, tmp_path):
    site, off = open_site(1), tmp_path / "off"
    able = {"uniserver_power": {"shutdown_command": f"touch {off}"}}
    site.add("b", able)
    site.add("c", able | {"uniserver": {"dry_run": True}})
    site.add("d", {"uniserver_power": {"shutdown_command": "false"}})
    api, placement = ComputeApi(site.admin.access), PlacementApi(site.admin.access)

    def refuses(host, words):
        with pytest.raises(BadInput, match=words):
            host_commands.send(api, host, Command(Verb.SHUT_DOWN))
        assert not off.exists()

    assert {
        each["service"]["host"]
        for each in api.hypervisors()
        if host_summary.read(each["cpu_info"]).can_shut_down
    } == {"b", "d"}
    refuses("a", "has no .* shutdown_command")
    refuses("c", "dry run")
    refuses("d", "exits with 1")
    server = site.boot(0, host="b")
    refuses("b", "has a guest")
    site.delete(server)
    wait_until(lambda: not site.allocations()["b"], "its room to be free")

    (provider,) = placement.find([("name", "b")])
    arriving = marks.hold_consumer()
    placement.write({arriving: Claim({provider: {"VCPU": 1}}, "project", "user")})
    refuses("b", "on its way")
    placement.write({arriving: placement.claim(arriving).emptied()})

    host_commands.send(api, "b", Command(Verb.SHUT_DOWN))
    assert off.exists()
    # Neither service gets the time to stop.
    for name, cause in (("b", "clean_reboot"), ("d", "crash")):
        site.restart(name, cleanly=False, reboot=True)
        assert site.machines[name].manager.agent.monitor.health.cause == cause
