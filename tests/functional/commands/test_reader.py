"""The shipped policy lets one project's readers read the fleet, and does no more."""

import time
import types
from unittest import mock

import pytest
from nova import context, policies
from nova import policy as nova_policy
from oslo_config import cfg
from oslo_policy import policy

from nova_uniserver import clock
from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Refused
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.commands import logins
from tests.functional.commands.logins import OPERATORS

pytestmark = releases.PLACEMENT


def results(login, words):
    """Return what a command shows. Some also exit with 1, for a cloud in trouble."""
    done = logins.run_fully(login, *words.split())
    assert done.stdout, (words, done.messages)
    return done.status, done.result, done.messages


def test_a_reader_sees_what_an_admin_sees_and_changes_nothing(
    open_cluster, monkeypatch
):
    logins.add_readers(monkeypatch)
    cluster, owner = open_cluster(3, vcpus=2), Client("tenant")

    zone = {"aggregate": {"name": "east", "availability_zone": "east"}}
    zone = cluster.admin.call("POST", "/os-aggregates", zone)["aggregate"]["id"]
    cluster.admin.call(
        "POST", f"/os-aggregates/{zone}/action", {"add_host": {"host": "b"}}
    )

    def boot(priority, host, vcpus, **more):
        others = [each for each in cluster.machines if each != host]
        for each in others:
            cluster.set_service(each, status="disabled")
        server = owner.request(host, cluster.admin.flavor(priority, vcpus), **more)
        cluster.await_server(server, "ACTIVE")
        for each in others:
            cluster.set_service(each, status="enabled")
        return server

    moved = boot(3, "a", 2, hints={"group": owner.group("affinity")})
    victim, dead = boot(0, "b", 2), boot(2, "c", 2)
    cluster.watch()
    cluster.make_unreliable("a")
    cluster.await_move(moved)
    cluster.die("c")
    cluster.await_event(Kind.STRANDED, server=dead)
    wait_until(lambda: cluster.command("incident", "list")[1], "the incident's record")
    cluster.recovery.stop()
    assert cluster.command("maintenance", "start", "a")[0] == 0

    admin, reader = logins.api("admin"), logins.api("reader", OPERATORS)
    assert "403" in logins.run(reader, "host", "list")[1]
    logins.load_reader_policy()
    answers = []
    reader.access.session.session.hooks["response"].append(
        lambda answer, **_: answers.append((answer.status_code, answer.url))
    )
    status, listed = logins.run(reader, "server", "list")
    assert status == 0, listed
    assert {each["server"] for each in listed} == {victim, dead}
    now = time.time()
    stopped = types.SimpleNamespace(time=lambda: now, monotonic=time.monotonic)
    for words in (
        "host list",
        "host show a",
        "host plan b",
        "server list",
        f"server history {moved}",
        "room list --servers",
        "zone plan east",
        "status",
        "capacity",
        "incident list",
        "incident show c",
        "part list",
        "power status",
        "power list",
        "maintenance list",
        "maintenance start b --dry-run --evict",
    ):
        # What counts up with the time can differ between two runs.
        with mock.patch.object(clock, "time", stopped):
            admins, readers = (results(each, words) for each in (admin, reader))
        assert readers == admins, words
    assert logins.run(reader, "explain", "a")[1]["state"] == "unreliable"
    # A command may pass over a refusal, and so show less in another cloud.
    assert answers
    assert [url for status, url in answers if status == 403] == []

    before = cluster.marks()
    for words, cause in {
        "pause": "403",
        "maintenance start b": "403",
        "maintenance end a": "403",
        "host recover c --confirm-off": "403",
        "reset a": "admin role",
        "drill b unreliable": "admin role",
        f"server set {moved} --exempt": "admin role",
    }.items():
        status, message = logins.run(reader, *words.split())
        assert (status, cause in message) == (1, True), message
    with pytest.raises(Refused, match="403"):
        reader.delete(moved)
    assert cluster.marks() == before

    for user, project in (("reader", "tenant"), ("member", OPERATORS)):
        other = logins.api(user, project)
        assert "403" in logins.run(other, "host", "list")[1]
        with pytest.raises(Refused, match="403"):
            Client(user, project).placement.providers()
    assert logins.api("reader", "another").server(moved) is None


def allowed(enforcer, nova, roles, project):
    """Return the rules that a user passes, each with the owner of its target."""
    with mock.patch.object(nova_policy, "_ENFORCER", nova):
        user = context.RequestContext("user", project, roles=roles.split())
    targets = {
        "nobody": {},
        "itself": {"project_id": project, "user_id": "user"},
        "another": {"project_id": "another", "user_id": "another"},
    }
    return {
        (rule.name, owner)
        for rule in enforcer.registered_rules.values()
        for owner, target in targets.items()
        if enforcer.enforce(rule.name, target, user)
    }


def enforcer_for(rules, folder, text, new_defaults):
    options = cfg.ConfigOpts()
    options([], default_config_files=[], default_config_dirs=[])
    folder.mkdir()
    (file := folder / "policy.yaml").write_text(text)
    enforcer = policy.Enforcer(options, policy_file=str(file))
    options.set_override("enforce_new_defaults", new_defaults, "oslo_policy")
    enforcer.suppress_deprecation_warnings = True
    enforcer.register_defaults(rules)
    enforcer.load_rules()
    return enforcer


@pytest.mark.parametrize("new_defaults", [True, False])
@pytest.mark.parametrize("service", ["nova", "placement"])
def test_of_all_rules_the_reader_gains_only_reads_and_others_nothing(
    service, new_defaults, tmp_path
):
    from placement import policies as placement_policies

    source, file = {
        "nova": (policies, logins.NOVA_POLICY),
        "placement": (placement_policies, logins.PLACEMENT_POLICY),
    }[service]
    nova = enforcer_for(policies.list_rules(), tmp_path / "nova", "", new_defaults)
    stock, ours = (
        enforcer_for(source.list_rules(), tmp_path / name, text, new_defaults)
        for name, text in (("stock", ""), ("ours", logins.rules(file)))
    )

    def both(roles, project):
        return [
            allowed(each, each if service == "nova" else nova, roles, project)
            for each in (stock, ours)
        ]

    for roles, project in (
        ("reader", "tenant"),
        ("member reader", "tenant"),
        ("manager member reader", "tenant"),
        ("member reader", OPERATORS),
        ("other", OPERATORS),
        ("service", "service"),
        ("admin manager member reader", OPERATORS),
    ):
        before, after = both(roles, project)
        if "admin" in roles:
            # Nova 31 alone hides other projects' shares from an admin.
            before |= {each for each in after if each[0].endswith("shares:index")}
        assert after == before, (roles, project)

    before, after = both("reader", OPERATORS)
    gained = {name for name, _ in after - before}
    assert before <= after
    assert bool(gained) == (new_defaults or service == "placement")
    for name in gained:
        assert f'"{name}":' in file.read_text()
        assert "GET" in str(ours.registered_rules[name].operations), name
