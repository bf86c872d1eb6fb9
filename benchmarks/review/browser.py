"""Chromium, driven as a person would."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

IS_INSTALLED = all(map(shutil.which, ("chromium", "chromedriver")))


class Page:
    def __init__(self, driver: webdriver.Chrome) -> None:
        self.driver = driver

    def open(self, address: str, size: tuple[int, int] = (1366, 700)) -> None:
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.get(address)
        self.until(lambda: self.all("figure"))

    def all(self, selector: str) -> list[Any]:
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector: str) -> list[str]:
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.driver.execute_script(script, selector)

    def press(self, *keys: str) -> None:
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def until(self, condition: Callable[[], object]) -> None:
        WebDriverWait(self.driver, 60, 0.02).until(lambda _: condition())

    def accept(self) -> None:
        """By its key, once the page lets a new screen be accepted."""
        self.until(lambda: self.all("#accept:enabled"))
        self.press(webdriver.Keys.ENTER)

    def saved(self, count: int) -> None:
        self.until(lambda: self.texts("#status")[0].startswith(f"{count} answer"))

    def has_its_pictures(self) -> bool:
        script = "return [...document.querySelectorAll('img[src]')].every((i) => i.naturalWidth)"
        return self.driver.execute_script(script)


@contextmanager
def browser() -> Iterator[Page]:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Page(driver)
