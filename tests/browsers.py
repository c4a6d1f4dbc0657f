"""Chromium and Firefox through Selenium, with the drivers on the PATH and nothing downloaded."""

import shutil

import pytest
from selenium import webdriver

BROWSERS = [
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("chromium", "firefox")
]


def launch(name):
    if name == "chromium":
        options, service, kind = (
            webdriver.ChromeOptions(),
            webdriver.ChromeService,
            webdriver.Chrome,
        )
        options.add_argument("--no-sandbox")  # which it needs as root, as in a container
        browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    else:
        options, service, kind = (
            webdriver.FirefoxOptions(),
            webdriver.FirefoxService,
            webdriver.Firefox,
        )
        browser = shutil.which("firefox-esr") or shutil.which("firefox")
        driver = shutil.which("geckodriver")
    if not (browser and driver):
        pytest.skip(f"{name} or its driver is not installed")
    options.add_argument("--headless")
    options.binary_location, options.enable_bidi = browser, True
    return kind(options=options, service=service(driver))


def resize(browser, width, height=900):
    """Set the viewport, since a window cannot be as narrow as a phone."""
    viewport = {"width": width, "height": height}
    browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=viewport)
