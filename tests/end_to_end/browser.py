"""A real browser, for MLflow's pages on loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

# No name resolves, so a page cannot reach anything but the server under test.
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def browser(width=1800, height=1000):
    program = shutil.which("google-chrome") or shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("The PATH lacks chromedriver, or Chromium or Chrome.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*_FLAGS, f"--window-size={width},{height}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Or it does not start.
    # With both paths given, Selenium looks nothing up and downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
