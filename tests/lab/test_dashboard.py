"""The panel in a real Horizon and in Chromium."""

import pytest

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.conf.auth import Access
from nova_uniserver.status import controls
from tools.labcloud.dashboard import server
from tools.labcloud.dashboard.browser import Browser
from tools.labcloud.waiting import until

# HTML, an AngularJS expression as Horizon writes them, and one of Django's.
MARKUP = '<img src=x id="injected">{$ 1111*3 $}{{ 1111|add:2222 }}'


@pytest.fixture
def browser(site):
    try:
        with Browser(server.start(site.plan)) as browser:
            yield browser
    finally:
        site.control.stop(server.SERVICE)


def shows_markup_as_text(browser, selector):
    text = browser.find(selector).text
    return "<img src=x" in text and "3333" not in text and not browser.all("#injected")


def open_form(browser, action):
    link = f".uniserver-tools a[href*='/{action}/']"
    browser.find(".uniserver-tools .dropdown-toggle").click()
    browser.find(link).click()
    # It moves while it fades in.
    browser.find(".modal.in [type=submit]")


def submit(browser, outcome, **fields):
    browser.fill(**fields)
    browser.run("document.querySelector('.modal.in [type=submit]').click()")
    browser.find(outcome)


def test_an_admin_follows_a_failing_host_and_a_member_sees_nothing(site, browser):
    api = ComputeApi(Access(site.admin.session))
    (moved,) = site.boot(3, host="host1", name=MARKUP)
    browser.log_in("admin", site.plan.password)
    assert browser.find(f"#sidebar a[href='/{server.PANEL}']")

    browser.find("[data-status][href$='/host1/']").click()
    for tab, table in (("servers", "#residents"), ("plan", "#plan")):
        browser.find(f"[data-target='#host__{tab}']").click()
        assert shows_markup_as_text(browser, table)
    assert browser.find("#plan .label-success")

    site.use("host1").inject()
    until(lambda: moved not in site.admin.servers_on("host1"), "the server to move")

    def incident_names_the_server():
        browser.open("incidents/host1/")
        return browser.all(f"#downtimes a[href*='{moved}']")

    until(incident_names_the_server, "the incident's record")
    assert shows_markup_as_text(browser, "#downtimes")

    browser.open()
    browser.find("[data-status=unreliable][href$='/host1/']").click()
    try:
        open_form(browser, "pause")
        submit(browser, ".uniserver-tools a[href*='/resume/']", reason=MARKUP)
        assert controls.pauses(api)["host1"].author == "admin"
        assert shows_markup_as_text(browser, "#host__overview")
    finally:
        controls.resume(api, ["host1"])

    open_form(browser, "reset")
    submit(browser, ".modal .has-error", confirmation="host2")
    assert site.state("host1") == "Unreliable"
    submit(browser, "#host__overview .label-success", confirmation="host1")

    # This user of the services has the role "service" alone.
    browser.log_in("host", site.plan.secret("host"), "project/api_access/")
    browser.find("#sidebar")
    assert not browser.all(f"a[href*='{server.PANEL}']")
    browser.open("hosts/host1/")
    assert not browser.all("#uniserver")
    navigation = "return performance.getEntriesByType('navigation')[0].responseStatus"
    assert browser.run(navigation) == 403
