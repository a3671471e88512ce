"""The panel's pages and forms, on the embedded cloud. tests/lab has the browser."""

import pytest

pytest.importorskip("horizon", reason="the older releases' environments lack Horizon")

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import FLEET, MarkStore
from nova_uniserver.demo import endpoints
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.incidents import Outcome
from tests.functional.dashboard.horizon import Visitor

MARKUP = '<img src="x">'


def marks(site):
    return MarkStore(ComputeApi(site.admin.access)).read()


def spy(monkeypatch, name):
    """Return a list that gains the argument of each call of this method."""
    calls, method = [], getattr(ComputeApi, name)

    def call(api, argument):
        calls.append(argument)
        return method(api, argument)

    monkeypatch.setattr(ComputeApi, name, call)
    return calls


def test_pages_of_a_fleet_in_trouble(open_site, monkeypatch):
    shared = {"uniserver": {"disk_store": "shared"}}
    site, admin = open_site(3, shared, vcpus=2, recovery=True), Visitor()
    site.boot(3, 2, name="unmoved", host="b")
    stuck = site.boot(2, 2, name=MARKUP, host="a")
    victim = site.boot(0, 2, name="victim", host="c")
    site.boot(3, 2, name="newcomer")
    site.await_server(victim, "SHELVED_OFFLOADED")
    site.make_unreliable("a")
    site.set_service("b", forced_down=True)

    def servers(query=""):
        return [(row[0], row[4]) for row in admin.rows(f"servers/{query}", "servers")]

    wait_until(lambda: site.statuses(stuck).count("error") >= 3, "three tries")
    # A further try would show the server as moving.
    site.recovery.stop()
    wait_until(lambda: servers("?status=stranded") == [(MARKUP, "Stranded")], "its end")
    assert servers() == [
        (MARKUP, "Stranded"),
        ("unmoved", "Waiting"),
        ("victim", "Evicted"),
    ]
    overview = admin.page()
    assert overview.xpath("//@data-status") == ["unreliable", "down", "reliable"]
    assert [row[0] for row in admin.rows("", "hosts")] == ["b", "a"]
    assert [row[0] for row in admin.rows("hosts/?q=C&status=reliable", "hosts")] == [
        "c"
    ]
    assert admin.rows("hosts/a/?tab=host__servers", "residents")[0][0] == MARKUP
    (planned,) = admin.rows("hosts/c/?tab=host__plan", "plan")
    assert planned[:4] == ["newcomer", "3", "c", "Stranded"]
    assert [row[0] for row in admin.rows("parts/", "parts")] == ["a"]
    assert admin.request("hosts/z/").status_code == 404

    # Each page ends after one row, and the links lead through all of them.
    monkeypatch.setattr("horizon.utils.functions.get_page_size", lambda request: 1)
    for path, names in (("hosts/", "b a c"), ("servers/", f"unmoved {MARKUP} victim")):
        seen, links = [], [""]
        while links:
            page = admin.page(path + links[0])
            seen += page.xpath("//tbody/tr/td[1]/a/text()")
            links = page.xpath("//tfoot//a[contains(., 'Next')]/@href")
        assert " ".join(seen) == names


def test_hosts_that_are_off_on_purpose_and_shelved_servers(open_site, monkeypatch):
    site, admin = open_site(4, vcpus=3), Visitor()
    low = [site.boot(0, name="low", host="a") for _ in range(2)]
    for server in (*low, site.boot(3, host="a")):
        site.admin.call("POST", f"/servers/{server}/action", {"shelve": None})
        site.await_server(server, "SHELVED_OFFLOADED")
    site.boot(3, name="left", host="b")
    for host in "bcd":
        site.set_service(host, status="disabled", forced_down=True)
    monkeypatch.setattr("nova_uniserver.dashboard.views._COUNTED", 1)
    monkeypatch.setattr("nova_uniserver.dashboard.servers.TIME_LIMIT", 0)
    statuses = ["reliable", "down", "disabled", "disabled"]

    lists, actions = spy(monkeypatch, "servers"), spy(monkeypatch, "actions")
    page = admin.page()
    assert {each.get("host") for each in lists} == {"b"}
    assert page.xpath("//@data-status") == statuses
    assert page.xpath("//a[contains(., 'Servers down')]/strong/text()") == ["1"]

    read, links = [], ["?status=evicted"]
    while links:
        actions.clear()
        links = admin.page(f"servers/{links[0]}").xpath("//*[@id='unread']/a/@href")
        read.append(list(actions))
    assert read == [[each] for each in sorted(low)]

    site.endpoints.down.add("placement")
    for few in (20, 1):
        monkeypatch.setattr("nova_uniserver.status.overview._FEW_HOSTS", few)
        assert admin.page().xpath("//@data-status") == statuses


def test_a_migration_is_shown_as_a_success():
    Visitor()
    from nova_uniserver.dashboard import cells

    for outcome in (Outcome.LIVE_MIGRATED, Outcome.COLD_MIGRATED):
        assert "label-success" in cells.label(outcome)


def test_orders_and_who_may_give_them(open_site):
    site, admin = open_site(hosts=2), Visitor()
    site.make_unreliable("a")
    site.set_service("b", forced_down=True)
    before = marks(site)
    dangerous = ("start_maintenance/a/", "reset/a/", "recover/b/")

    for page in dangerous:
        for typed in ("", "other"):
            assert not admin.order(page, confirmation=typed)
    assert not admin.order("recover/a/", confirmation="a")
    assert not admin.order("pause/z/", duration=3600)
    assert not admin.order("pause/a/", duration=3600, reason="long" * 100)
    # Its token would do for Nova, so only the panel can have refused.
    member = Visitor(endpoints.ADMIN, "member")
    pages = (
        "",
        "hosts/",
        "hosts/a/",
        "servers/",
        "parts/",
        "incidents/",
        "incidents/a/",
    )
    for page in (*pages, *dangerous, "end_maintenance/a/", "pause/a/", "pause_fleet/"):
        fields = {"confirmation": page[-2:-1], "duration": 3600}
        assert member.request(page).status_code == 403
        assert member.request(page, fields).status_code == 403
    assert marks(site) == before
    assert site.stats("a")["uniserver_state"] == "unreliable"

    assert admin.order("reset/a/", confirmation="a")
    assert admin.page().xpath("//@data-status") == ["reliable", "down"]
    for fields in ({}, {"confirm_off": "on"}):
        assert admin.order("recover/b/", confirmation="b", **fields)
        assert marks(site).orders["b"].confirm_off == bool(fields)
    for fields in ({}, {"evict": "on"}):
        assert admin.order(dangerous[0], confirmation="a", reason=MARKUP, **fields)
        mark = marks(site).maintenance["a"]
        assert (mark.reason, mark.author, mark.evict) == (MARKUP, "admin", bool(fields))
    assert admin.order("pause_fleet/", duration=900, reason=MARKUP)
    assert admin.order("pause/a/", duration=3600, reason=MARKUP)
    found = marks(site)
    left = {host: each.until - found.read_at for host, each in found.pauses.items()}
    assert left == pytest.approx({FLEET: 900, "a": 3600}, abs=60)
    page = admin.page("hosts/a/").get_element_by_id("uniserver")
    assert page.text_content().count(MARKUP) == 4
    assert not page.xpath(".//img")
    assert admin.order("resume_fleet/")
    assert list(marks(site).pauses) == ["a"]
    assert admin.order("resume/a/")
    assert admin.order("end_maintenance/a/", bring_back="on")
    found = marks(site)
    assert not (found.pauses or found.maintenance)
    assert found.maintenance_ends["a"].bring_back


def test_a_slow_api_and_an_outage(open_site, monkeypatch):
    site, admin = open_site(hosts=2), Visitor(endpoints.SERVICE_USER)
    site.boot(3, host="a")
    monkeypatch.setattr("nova_uniserver.dashboard.connection.SLOW", 0)

    def statuses():
        return admin.page().xpath("//@data-status")

    assert statuses() == ["reliable", "reliable"]
    site.make_unreliable("a")
    site.set_service("b", forced_down=True)
    assert statuses() == ["reliable", "down"]
    assert admin.request("?refresh=1").status_code == 302
    assert statuses() == ["unreliable", "down"]

    site.set_service("b", forced_down=False)
    site.endpoints.down.add("placement")
    assert admin.page("hosts/a/?tab=host__plan").find_class("uniserver-error")
    site.endpoints.down.add("compute")
    for page in ("", "hosts/", "hosts/a/", "servers/", "parts/", "incidents/"):
        response = admin.request(page)
        assert response.status_code == 503
        assert b"the compute API" in response.content
    assert b"the compute API" in admin.request("resume/a/", {}).content
