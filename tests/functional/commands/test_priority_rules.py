"""Mistakes in the rules of priority raise an alert, and commands use the true rules."""

import pytest
from oslo_config import cfg

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import published_settings
from nova_uniserver.demo import front
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests import command
from tests.functional import releases
from tools.labcloud.plan import write_ini

QUICK = {"uniserver_recovery": {"interval": 0.1}}


def alerts(ward, naming="", **about):
    return ward.told(Kind.PRIORITY_RULES, naming, **about)


def await_alert(ward, naming, reason):
    return ward.await_event(Kind.PRIORITY_RULES, naming, reason=reason)


def await_rounds(ward, path):
    def count():
        return sum(each[3].endswith(path) for each in ward.front.requests)

    goal = count() + 2
    wait_until(lambda: count() >= goal, f"two more requests for {path}")


def flavor(ward, name, specs, **more):
    """Make a flavor as the openstack client does, which Nova does not validate."""
    made = ward.admin.flavor(None, name=name, **more)
    path = f"/flavors/{made}/os-extra_specs"
    ComputeApi(ward.admin.access, "2.61").call("POST", path, {"extra_specs": specs})
    return made


def boot(ward, flavor):
    server = ward.admin.request("server", flavor)
    ward.await_server(server, "ACTIVE")
    return server


def test_a_flavor_whose_mark_has_no_effect_raises_one_alert(open_ward):
    ward = open_ward(0, QUICK)
    cfg.CONF.set_override("max_limit", 3, "api")
    flavor(ward, "good", {"uniserver:priority": "3", "acme:priority": "high"})
    flavor(ward, "bare", {"priority": "high"})
    flavor(ward, "word", {"uniserver:priority": "high"})
    ward.start_recovery()
    private = {"os-flavor-access:is_public": False}
    flavor(ward, "typo", {"uniserver:priorty": "0"}, **private)

    for name in ("bare", "word", "typo"):
        assert await_alert(ward, f"'{name}'", "bad_extra_spec").alert
    cfg.CONF.clear_override("max_limit", "api")
    await_rounds(ward, "/flavors/detail")
    assert len(alerts(ward)) == 3


def test_a_name_that_matches_nothing_raises_an_alert(open_ward):
    rules = {
        "exempt_flavors": ["private", "deleted", "amphorra"],
        "flavor_priorities": {"nothing": 3},
        "exempt_projects": [front.ADMIN, "octavia"],
    }
    ward = open_ward(1, {"uniserver": rules, **QUICK})
    ward.admin.flavor(None, name="amphora")
    ward.admin.flavor(None, name="private", **{"os-flavor-access:is_public": False})
    deleted = ward.admin.flavor(None, name="deleted")
    boot(ward, deleted)
    ward.admin.call("DELETE", f"/flavors/{deleted}")
    ward.start_recovery()

    assert "'amphora'" in await_alert(ward, "'amphorra'", "unknown_flavor").sentence
    await_alert(ward, "'nothing'", "unknown_flavor")
    await_alert(ward, "'octavia'", "unknown_project")
    await_rounds(ward, "/flavors/detail")
    # Before microversion 2.47 the API does not show a deleted flavor's name.
    assert len(alerts(ward)) - len(alerts(ward, "'deleted'")) == 3
    shown = ward.admin.servers()[0]["flavor"]["original_name"]
    assert bool(alerts(ward, "'deleted'")) == (shown != "deleted")


def test_commands_without_a_nova_conf_go_by_the_services_rules(open_ward):
    many = {f"flavor-{number}": 1 for number in range(100)}
    rules = {
        "uniserver": {"flavor_priorities": {**many, "db": 3, "batch": 0}},
        "uniserver_preemption": {"preempt_on": ["boot"]},
    }
    ward = open_ward(2, rules, vcpus=1)
    db = boot(ward, ward.admin.flavor(None, name="db"))
    boot(ward, ward.admin.flavor(None, name="batch"))
    ward.watch()

    def shown():
        plan = ward.command("host", "plan", ward.host(db))[1]
        return [(r["server"], r["priority"], r["outcome"]) for r in plan]

    # With the default of preempt_on, it would evict the other server.
    wait_until(lambda: shown() == [(db, 3, "stranded")], "the true plan", 30)
    hosts = ward.command("host", "list")[1]
    assert sorted(list(h["servers"]) for h in hosts) == [["priority 0"], ["priority 3"]]
    assert not alerts(ward, reason="options_differ")


def test_a_host_with_other_rules_raises_an_alert(open_ward):
    ward = open_ward(1, QUICK)
    ward.add("stock", stock=True)
    ward.add("odd", {"uniserver": {"default_priority": 0}})
    ward.start_recovery()

    assert (
        "0 for host odd"
        in await_alert(ward, "default_priority", "options_differ").sentence
    )
    await_rounds(ward, "/os-hypervisors/detail")
    assert len(alerts(ward)) == 1


def test_a_scheduler_with_other_rules_raises_an_alert(open_ward):
    ward = open_ward(0, QUICK)
    ward.start_recovery({"uniserver": {"high_priority_threshold": 3}})

    alert = await_alert(ward, "high_priority_threshold", "options_differ")
    assert "2 for the scheduler" in alert.sentence
    assert not ward.told(Kind.FAULT)


@releases.TOOZ
def test_a_standby_with_other_rules_raises_an_alert(open_ward, tmp_path):
    lock = {"interval": 0.1, "coordination_url": f"file://{tmp_path}"}
    ward = open_ward(0, {"uniserver_recovery": lock})
    first = ward.start_recovery()
    wait_until(lambda: first.leadership.active, "the first to be active")
    ward.start_recovery({"uniserver": {"default_priority": 1}})

    assert (
        "1 for the standby"
        in await_alert(ward, "default_priority", "options_differ").sentence
    )


def test_check_names_each_mistake(open_ward):
    pytest.importorskip("oslo_upgradecheck")
    ward = open_ward(1, {"uniserver": {"exempt_flavors": ["nothing"]}, **QUICK})
    fixed = flavor(ward, "fixed", {"uniserver:priority": "low"})
    boot(ward, fixed)
    specs = {"extra_specs": {"uniserver:priority": "0"}}
    ward.admin.call("POST", f"/flavors/{fixed}/os-extra_specs", specs)
    flavor(ward, "typo", {"uniserver:priorty": "0"})
    ward.watch()
    files = ["--config-file", ward.directory / "auth.conf", "--config-file"]
    own = write_ini(ward.directory / "own.conf", {"uniserver": {"default_priority": 1}})

    rows = command.run("check", "--role", "recovery", *files, own).result
    (row,) = (each for each in rows if each["check"] == "priorities")
    assert row["result"] == "warning"
    for name in ("'fixed'", "'typo'", "'nothing'", "default_priority"):
        assert name in row["details"]


def test_a_scheduler_renews_its_record(open_ward, monkeypatch):
    def records():
        found = published_settings.read(ward.marks().settings)
        return [each.time for each in found if each.role == "scheduler"]

    ward = open_ward(0)
    ward.start_recovery()
    (first,) = wait_until(records, "the scheduler's record")
    monkeypatch.setattr(published_settings, "_RENEW", 0)
    tasks = dict(ward.scheduler._periodic_tasks)

    def renewed():
        tasks["_publish_settings"](ward.scheduler, None)
        return records() > [first]

    wait_until(renewed, "a newer record")
