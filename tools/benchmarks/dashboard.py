"""How long the panel's pages take to load in a browser, in a large fleet."""

import time
from typing import Any

from tools.benchmarks import crowded
from tools.labcloud import lab
from tools.labcloud.control import Control
from tools.labcloud.dashboard import server
from tools.labcloud.dashboard.browser import Browser
from tools.labcloud.plan import HOME, Plan

#: Each page's address, and an element that it has only if it has worked.
_PAGES = {
    "overview_first": ("?refresh=1", "[data-status]"),
    "overview": ("", "[data-status]"),
    "hosts": ("hosts/?page=2", "#hosts .label"),
    "host": ("hosts/host1/", "#host__overview .label"),
    "host_servers": ("hosts/host1/?tab=host__servers", "#residents a"),
    "servers": ("servers/", "#servers .label"),
    "incidents": ("incidents/", "#incidents"),
    "host_plan": ("hosts/host1/?tab=host__plan", "#plan .label"),
}
_GROW = (
    "from tools.benchmarks.inside.crowd import Crowd; crowd = Crowd(); "
    "crowd.grow_to({}); crowd.fill_racks(); crowd.add_trouble()"
)


def run() -> Any:
    """The time to load each page of the Horizon panel, with 1,000 hosts."""
    with lab.running(Plan.new(len(crowded.MIXES), fake=True), crowded.OPTIONS) as plan:
        crowded.prepare(plan)
        grow(plan, 1000)
        with Browser(server.start(plan)) as browser:
            browser.log_in("admin", plan.password)
            return measure(browser)


def grow(plan: Plan, hosts: int) -> None:
    command = ["python", "-c", _GROW.format(hosts)]
    Control(plan).run(command, "bench", {"UNISERVER_LAB_DIR": str(HOME)})


def measure(browser: Browser) -> dict[str, float]:
    say, found = lab.progress(), {}
    for name, (page, element) in _PAGES.items():
        began = time.monotonic()
        browser.open(page)
        browser.find(element)
        found[f"{name}_seconds"] = round(time.monotonic() - began, 1)
        say(f"loaded {name}")
        if name == "overview":
            found["hosts"] = len(browser.all("[data-status]"))
            found["hosts_reliable"] = len(browser.all("[data-status=reliable]"))
    return found
