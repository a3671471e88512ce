"""Debian's Chromium, which can reach nothing but the machine's loopback interface."""

import os
from typing import Any, Self
from unittest import mock

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.remote.webelement import WebElement

from tools.labcloud.dashboard.server import PANEL
from tools.labcloud.waiting import until

_ARGUMENTS = (
    "--headless",
    # Its sandbox does not work for root.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--window-size=1400,1150",
    # It makes no requests of its own, and no name or address but ours resolves.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-extensions",
    "--disable-sync",
    "--disable-features=AutofillServerCommunication,NetworkTimeServiceQuerying,"
    "OptimizationHints,MediaRouter,Translate,DnsOverHttps,PasswordLeakDetection",
    # These two ignore the switches above, so they get an address that is no server's.
    "--component-updater=url-source=data:,",
    "--gaia-url=data:,",
    # Or it probes the route to a public address.
    "--enable-features=EnableIPv6ReachabilityOverride",
    "--allow-browser-signin=false",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    """A context manager. Elements are named by CSS selectors."""

    def __init__(self, url: str) -> None:
        self._url = url
        options = webdriver.ChromeOptions()
        options.binary_location = "/usr/bin/chromium"
        for each in _ARGUMENTS:
            options.add_argument(each)
        options.add_experimental_option("prefs", {"credentials_enable_service": False})
        # Given the driver's path, Selenium downloads nothing and reports nothing.
        service = webdriver.ChromeService("/usr/bin/chromedriver")
        proxies = {k: "" for k in os.environ if k.lower().endswith("_proxy")}
        with mock.patch.dict(os.environ, proxies):
            self.driver = webdriver.Chrome(options, service)
        # As long as the driver itself waits for a page.
        connection: Any = self.driver.command_executor
        connection.client_config.timeout = 300

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.driver.quit()

    def log_in(self, user: str, password: str, page: str = PANEL) -> None:
        self.driver.delete_all_cookies()
        self.driver.get(f"{self._url}auth/login/?next=/{page}")
        self.fill(username=user, password=password)
        self.find("#loginBtn").click()
        until(lambda: "auth/login" not in self.driver.current_url, "the login", 60)

    def open(self, page: str = "") -> None:
        """Load one of the panel's pages."""
        self.driver.get(self._url + PANEL + page)

    def find(self, selector: str) -> WebElement:
        """Wait until such an element is visible, and return it."""

        def visible() -> WebElement | None:
            try:
                return next((e for e in self.all(selector) if e.is_displayed()), None)
            except StaleElementReferenceException:
                return None

        return until(visible, f"{selector} to appear", 60)

    def all(self, selector: str) -> list[WebElement]:
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def fill(self, **fields: str) -> None:
        for name, text in fields.items():
            field = self.find(f"#id_{name}")
            field.clear()
            field.send_keys(text)

    def run(self, script: str) -> Any:
        return self.driver.execute_script(script)
