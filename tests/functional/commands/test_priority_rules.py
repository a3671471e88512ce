"""Mistakes in the rules of priority raise an alert, and commands use the true rules."""

import pytest
from oslo_config import cfg

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import published_settings
from nova_uniserver.compat import abilities
from nova_uniserver.demo import endpoints
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests import command
from tests.functional import releases
from tools.labcloud.plan import write_ini

QUICK = {"uniserver_recovery": {"interval": 0.1}}


def alerts(cluster, naming="", **about):
    return cluster.events_of(Kind.PRIORITY_RULES, naming, **about)


def await_alert(cluster, naming, reason):
    return cluster.await_event(Kind.PRIORITY_RULES, naming, reason=reason)


def await_rounds(cluster, path):
    def count():
        return sum(each[3].endswith(path) for each in cluster.endpoints.requests)

    goal = count() + 2
    wait_until(lambda: count() >= goal, f"two more requests for {path}")


def flavor(cluster, name, specs, **more):
    """Make a flavor as the openstack client does, which Nova does not validate."""
    made = cluster.admin.flavor(None, name=name, **more)
    path = f"/flavors/{made}/os-extra_specs"
    ComputeApi(cluster.admin.access, "2.61").call("POST", path, {"extra_specs": specs})
    return made


def boot(cluster, flavor):
    server = cluster.admin.request("server", flavor)
    cluster.await_server(server, "ACTIVE")
    return server


def test_a_flavor_whose_mark_has_no_effect_raises_one_alert(open_cluster):
    cluster = open_cluster(0, QUICK)
    cfg.CONF.set_override("max_limit", 3, "api")
    flavor(cluster, "good", {"uniserver:priority": "3", "acme:priority": "high"})
    flavor(cluster, "bare", {"priority": "high"})
    flavor(cluster, "word", {"uniserver:priority": "high"})
    cluster.start_recovery()
    private = {"os-flavor-access:is_public": False}
    flavor(cluster, "typo", {"uniserver:priorty": "0"}, **private)

    for name in ("bare", "word", "typo"):
        assert await_alert(cluster, f"'{name}'", "bad_extra_spec").alert
    cfg.CONF.clear_override("max_limit", "api")
    await_rounds(cluster, "/flavors/detail")
    assert len(alerts(cluster)) == 3


def test_a_name_that_matches_nothing_raises_an_alert(open_cluster):
    rules = {
        "exempt_flavors": ["private", "deleted", "amphorra"],
        "flavor_priorities": {"nothing": 3},
        "exempt_projects": [endpoints.ADMIN, "octavia"],
    }
    cluster = open_cluster(1, {"uniserver": rules, **QUICK})
    cluster.admin.flavor(None, name="amphora")
    cluster.admin.flavor(None, name="private", **{"os-flavor-access:is_public": False})
    deleted = cluster.admin.flavor(None, name="deleted")
    boot(cluster, deleted)
    cluster.admin.call("DELETE", f"/flavors/{deleted}")
    cluster.start_recovery()

    assert "'amphora'" in await_alert(cluster, "'amphorra'", "unknown_flavor").sentence
    await_alert(cluster, "'nothing'", "unknown_flavor")
    await_alert(cluster, "'octavia'", "unknown_project")
    await_rounds(cluster, "/flavors/detail")
    # Before microversion 2.47 the API does not show a deleted flavor's name.
    assert len(alerts(cluster)) - len(alerts(cluster, "'deleted'")) == 3
    assert bool(alerts(cluster, "'deleted'")) != abilities.CLAIMS


def test_commands_without_a_nova_conf_go_by_the_services_rules(open_cluster):
    many = {f"flavor-{number}": 1 for number in range(100)}
    rules = {
        "uniserver": {"flavor_priorities": {**many, "db": 3, "batch": 0}},
        "uniserver_preemption": {"preempt_on": ["boot"]},
    }
    cluster = open_cluster(2, rules, vcpus=1)
    db = boot(cluster, cluster.admin.flavor(None, name="db"))
    boot(cluster, cluster.admin.flavor(None, name="batch"))
    cluster.watch()

    def shown():
        plan = cluster.command("host", "plan", cluster.host(db))[1]
        return [(r["server"], r["priority"], r["outcome"]) for r in plan]

    # With the default of preempt_on, it would evict the other server.
    wait_until(lambda: shown() == [(db, 3, "stranded")], "the true plan", 30)
    hosts = cluster.command("host", "list")[1]
    assert sorted(list(h["servers"]) for h in hosts) == [["priority 0"], ["priority 3"]]
    assert not alerts(cluster, reason="options_differ")


def test_a_host_with_other_rules_raises_an_alert(open_cluster):
    cluster = open_cluster(1, QUICK)
    cluster.add("stock", stock=True)
    cluster.add("odd", {"uniserver": {"default_priority": 0}})
    cluster.start_recovery()

    assert (
        "0 for host odd"
        in await_alert(cluster, "default_priority", "options_differ").sentence
    )
    await_rounds(cluster, "/os-hypervisors/detail")
    assert len(alerts(cluster)) == 1


def test_a_scheduler_with_other_rules_raises_an_alert(open_cluster):
    cluster = open_cluster(0, QUICK)
    cluster.start_recovery({"uniserver": {"high_priority_threshold": 3}})

    alert = await_alert(cluster, "high_priority_threshold", "options_differ")
    assert "2 for the scheduler" in alert.sentence
    assert not cluster.events_of(Kind.FAULT)


@releases.TOOZ
def test_a_standby_with_other_rules_raises_an_alert(open_cluster, tmp_path):
    lock = {"interval": 0.1, "coordination_url": f"file://{tmp_path}"}
    cluster = open_cluster(0, {"uniserver_recovery": lock})
    first = cluster.start_recovery()
    wait_until(lambda: first.leadership.active, "the first to be active")
    cluster.start_recovery({"uniserver": {"default_priority": 1}})

    assert (
        "1 for the standby"
        in await_alert(cluster, "default_priority", "options_differ").sentence
    )


def test_check_names_each_mistake(open_cluster):
    pytest.importorskip("oslo_upgradecheck")
    cluster = open_cluster(1, {"uniserver": {"exempt_flavors": ["nothing"]}, **QUICK})
    fixed = flavor(cluster, "fixed", {"uniserver:priority": "low"})
    boot(cluster, fixed)
    specs = {"extra_specs": {"uniserver:priority": "0"}}
    cluster.admin.call("POST", f"/flavors/{fixed}/os-extra_specs", specs)
    flavor(cluster, "typo", {"uniserver:priorty": "0"})
    cluster.watch()
    files = ["--config-file", cluster.directory / "auth.conf", "--config-file"]
    own = write_ini(
        cluster.directory / "own.conf", {"uniserver": {"default_priority": 1}}
    )

    rows = command.run("check", "--role", "recovery", *files, own).result
    (row,) = (each for each in rows if each["check"] == "priorities")
    assert row["result"] == "warning"
    for name in ("'fixed'", "'typo'", "'nothing'", "default_priority"):
        assert name in row["details"]


def test_a_scheduler_renews_its_record(open_cluster, monkeypatch):
    def records():
        found = published_settings.read(cluster.marks().settings)
        return [each.time for each in found if each.role == "scheduler"]

    cluster = open_cluster(0)
    cluster.start_recovery()
    (first,) = wait_until(records, "the scheduler's record")
    monkeypatch.setattr(published_settings, "_RENEW", 0)
    tasks = dict(cluster.scheduler._periodic_tasks)

    def renewed():
        tasks["_publish_settings"](cluster.scheduler, None)
        return records() > [first]

    wait_until(renewed, "a newer record")
