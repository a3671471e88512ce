import pytest
from oslo_config import cfg

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.client import HOST
from nova_uniserver.exception import Refused
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import Machine

OTHER_IMAGE = "76fa36fc-c930-4bf3-8c8a-ea2a2420deb6"
EXTENDED = {"uniserver_margins": {"mode": "extended"}}
NEVER_FLEET_WIDE = {"uniserver": {"max_unreliable_share": 1}}


def test_priority_and_state_decide_the_host(open_site):
    site = open_site(options=NEVER_FLEET_WIDE)
    site.make_unavailable("a")
    site.make_unreliable("b")
    hosts = {p: site.host(site.boot(p)) for p in (0, 1, 2, 3, None)}
    assert hosts == {0: "c", 1: "c", 2: "c", 3: "c", None: "c"}
    assert site.refuses(0, host="a")
    assert site.refuses(2, host="b")
    assert site.events_of(Kind.REFUSED, reason="state_rule")


def test_low_priority_takes_an_unreliable_host_only_as_a_last_resort(open_site):
    site = open_site(hosts=1, options=NEVER_FLEET_WIDE)
    site.add("b", EXTENDED, vcpus=64)
    site.make_unreliable("b")
    assert [site.host(site.boot(0, vcpus=8)) for _ in range(2)] == ["a", "b"]


def test_uniservers_rule_sends_low_priority_to_unreliable_hosts_first(open_site):
    site = open_site(2, {"uniserver": {"low_priority_hosts": "unreliable"}})
    site.make_unreliable("b")
    assert [site.host(site.boot(0)) for _ in range(2)] == ["b", "b"]


def test_low_priority_goes_to_extended_hosts_first_and_high_may_too(open_site):
    site = open_site(hosts=1, vcpus=64)
    site.add("b", EXTENDED)
    assert site.admin.marks("b") == {"RELIABLE", "EXTENDED"}
    assert site.events_of(Kind.STATE, "0.000579 per 300 s", host="b")
    assert site.host(site.boot(0)) == "b"
    site.boot(3, host="b")


def test_high_priority_prefers_nominal_margins_to_an_emptier_host(open_site):
    site = open_site(hosts=1)
    site.add("b", EXTENDED, vcpus=64)
    assert [site.host(site.boot(3, vcpus=8)) for _ in range(2)] == ["a", "b"]


def test_the_nominal_rule_keeps_high_priority_off_extended_hosts(open_site):
    site = open_site(hosts=1, options={"uniserver": {"high_priority_hosts": "nominal"}})
    site.add("b", EXTENDED, vcpus=64)
    assert site.host(site.boot(3, vcpus=8)) == "a"
    assert site.refuses(3)


def test_high_priority_avoids_a_blind_host_while_there_is_a_choice(open_site):
    site = open_site(hosts=1)
    blind = Machine("b", vcpus=64)
    blind.has_error_call = False
    site.start(blind)
    assert [site.host(site.boot(3, vcpus=8)) for _ in range(2)] == ["a", "b"]


def test_a_host_with_stock_nova_takes_boots_and_drains(open_site):
    site = open_site(hosts=1)
    site.add("b", stock=True)
    assert site.admin.marks("b") == set()
    site.boot(3, host="b")
    server = site.boot(3, host="a")
    site.start_drains()
    site.make_unreliable("a")
    assert site.await_move(server) == "b"


def test_an_evacuation_prefers_reliable_but_takes_unreliable(open_site):
    options = {"uniserver": {"max_unreliable_share": 1, "weight_multiplier": 0}}
    site = open_site(hosts=1, options=options)
    servers = [site.boot(3, vcpus=4), site.boot(3, vcpus=4)]
    site.add("b", vcpus=4)
    site.add("c", vcpus=64)
    site.add("d", vcpus=128)
    site.make_unreliable("c")
    site.make_unavailable("d")
    site.stop(site.machines["a"])
    site.set_service("a", forced_down=True)
    for server in servers:
        site.admin.act(server, "evacuate", {})
        site.await_status(server, "done")
    assert [each["dest_compute"] for each in site.migrations()][:2] == ["b", "c"]


def test_an_operators_move_obeys_the_rule_for_its_priority(open_site):
    site = open_site(hosts=2, options=NEVER_FLEET_WIDE)
    site.make_unreliable("b")
    high, low = site.boot(3, host="a"), site.boot(0, host="a")
    for server in (high, low):
        site.live_migrate(server)
    assert site.admin.await_idle(high)[HOST] == "a"
    assert site.admin.await_idle(low)[HOST] == "b"


def test_in_fleet_wide_trouble_the_rule_is_a_preference_for_boots(open_site):
    site = open_site(hosts=1, options={"uniserver": {"weight_multiplier": 0}})
    site.add("b", vcpus=64)
    site.add("c", vcpus=128)
    site.make_unreliable("b")
    assert site.refuses(3, host="b")

    site.make_unavailable("c")
    assert [site.host(site.boot(3, vcpus=8)) for _ in range(2)] == ["a", "b"]


def test_the_share_is_the_fleets_and_not_the_candidates(site):
    site.make_unreliable("a")
    for host in "bc":
        site.boot(None, vcpus=8, host=host)
    assert site.refuses(3)

    # Disabled hosts are no part of the fleet.
    for host in "bc":
        site.set_service(host, status="disabled")
    assert site.host(site.boot(3)) == "a"


def test_the_scheduler_goes_on_without_keystone_and_stays_strict(site):
    site.make_unreliable("a", "b")
    site.endpoints.down.add("keystone")
    assert site.host(site.boot(3, vcpus=8)) == "c"
    assert site.refuses(3)
    assert len(site.events_of(Kind.FAULT, "The scheduler", reason="host_count")) == 1


def test_a_rebuild_stays_on_its_host(open_site):
    site = open_site(hosts=1)
    server = site.boot(0)
    site.start_drains()
    site.make_unavailable("a")
    site.await_event(Kind.STRANDED, server=server)
    site.admin.act(server, "rebuild", {"imageRef": OTHER_IMAGE})
    rebuilt = site.admin.await_idle(server)
    assert (rebuilt["status"], rebuilt["image"]["id"]) == ("ACTIVE", OTHER_IMAGE)


def test_a_rebuild_beside_an_anti_affinity_peer_keeps_its_allocation(open_site):
    site = open_site(hosts=2)
    hints = {"group": site.group("anti-affinity")}
    first, second = (site.boot(3, host=host, hints=hints) for host in "ab")
    if "disable_group_policy_check_upcall" in cfg.CONF.workarounds:
        site._nova.flags(disable_group_policy_check_upcall=True, group="workarounds")
    forced = {"os-migrateLive": {"host": "b", "block_migration": "auto", "force": True}}
    ComputeApi(site.admin.access).call("POST", f"/servers/{first}/action", forced)
    site.await_status(first, "completed")
    site.admin.act(second, "rebuild", {"imageRef": OTHER_IMAGE})
    assert site.admin.await_idle(second)["status"] == "ACTIVE"
    assert site.used_vcpus() == {"b": 2}


def test_a_scheduler_in_a_dry_run_only_reports(open_site):
    site = open_site(hosts=0, options={"uniserver": {"dry_run": True}})
    site.add("a", {"uniserver": {"dry_run": False}})
    site.make_unavailable("a")
    server = site.boot(3)
    assert site.events_of(Kind.DRY_RUN, reason="state_rule", server=server)


def test_a_configured_filter_and_weigher_are_not_added_again(open_site):
    ours = "nova_uniserver.scheduler"
    configured = {
        "available_filters": [
            "nova.scheduler.filters.all_filters",
            f"{ours}.filter.UniServerFilter",
        ],
        "enabled_filters": ["UniServerFilter", "ComputeFilter"],
        "weight_classes": [f"{ours}.weigher.UniServerWeigher"],
    }
    site = open_site(options={"filter_scheduler": configured})
    hosts = site.scheduler.host_manager
    assert (len(hosts.enabled_filters), len(hosts.weighers)) == (2, 1)
    site.add("d", EXTENDED)
    assert site.host(site.boot(0)) == "d"


@releases.VALIDATORS
def test_the_api_refuses_a_bad_or_misspelt_priority(open_site):
    site = open_site(hosts=0)
    bad = [("uniserver:priority", v) for v in ("4", "-1", "high", "2.5", "")]
    for key, value in [*bad, ("uniserver:priorty", "2")]:
        with pytest.raises(Refused) as refusal:
            site.admin.flavor(None, extra_specs={key: value})
        assert refusal.value.status == 400
