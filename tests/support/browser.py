"""Drives the Prefect UI in the system's Chromium, which may reach only loopback addresses."""

import os
import re
import shutil
from contextlib import contextmanager
from datetime import date
from urllib.parse import urlsplit
from uuid import UUID

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="`chromium` is not on PATH")

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    # Playwright's routes intercept only page requests; this also blocks the browser's own.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextmanager
def open_page():
    """Yield a Playwright page, and fail on exit if it requested a URL that is not on loopback.

    Playwright runs an event loop in this thread, so call Prefect with `get_client(sync_client=True)`.
    """
    assert CHROMIUM, "Browser tests need `chromium` on PATH."
    blocked_urls = []

    def block_request(route):
        blocked_urls.append(route.request.url)
        route.abort()

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS) as browser,
    ):
        context = browser.new_context(viewport={"width": 1280, "height": 1400}, locale="en-US")
        context.route(lambda url: urlsplit(url).hostname not in LOOPBACK_HOSTS, block_request)
        yield context.new_page()
    assert not blocked_urls, f"The page requested non-loopback URLs: {blocked_urls}"


def sign_in(page, url, password):
    """Open `url` in the UI, and enter `password` on the sign-in screen to which it redirects."""
    page.goto(url)
    page.get_by_placeholder("admin:pass").fill(password)
    page.get_by_role("button", name="Login").click()
    page.get_by_placeholder("admin:pass").wait_for(state="detached")


def submit_run(page, deployment_url, **fields):
    """Fill in a deployment's custom-run form as a user would, and return the new flow run's id.

    A date goes to a picker, a bool to a switch, a list to a multiple choice or a list of text boxes, and
    anything else to a dropdown or a text box.
    """
    page.goto(f"{deployment_url}/run")
    for name, value in fields.items():
        label = page.locator("label").filter(has_text=re.compile(rf"^{re.escape(name)}( \(Optional\))?$"))
        _fill_field(page, label.locator("xpath=ancestor::div[fieldset][1]/fieldset"), value)
    with page.expect_response(re.compile(r"/create_flow_run$")) as response:
        page.get_by_role("button", name="Submit").click()
    assert response.value.ok, response.value.text()
    return UUID(response.value.json()["id"])


def get_artifacts_url(ui_url, flow_run_id):
    """Return the URL of a flow run's Artifacts tab."""
    return f"{ui_url}/runs/flow-run/{flow_run_id}?tab=Artifacts"


def _fill_field(page, field, value):
    field.wait_for()
    if field.get_by_role("tab").count():
        # `X | None` has a tab for each type.
        field.get_by_role("tab").filter(has_not_text="None").first.click()
        field = field.get_by_role("tabpanel")
    if isinstance(value, date):
        field.get_by_role("button").first.click()
        _select_date(page.get_by_role("dialog"), value)
    elif isinstance(value, bool):
        field.get_by_role("switch").set_checked(value)
    elif (dropdown := field.get_by_role("button", name=re.compile("^Select "))).count():
        for choice in value if isinstance(value, list) else [value]:
            dropdown.click()
            page.get_by_role("option", name=choice, exact=True).click()
            _close_popover(page)
    elif isinstance(value, list):
        for item in value:
            field.get_by_role("button", name="Add item").click()
            field.locator("input, textarea").last.fill(str(item))
    else:
        field.locator("input, textarea").fill(str(value))
    _close_popover(page)


def _select_date(calendar, day):
    cell = calendar.locator(f'td[data-day="{day}"]')
    while (month := calendar.locator("td[data-day]").nth(15).get_attribute("data-day")[:7]) != f"{day:%Y-%m}":
        calendar.get_by_role("button", name="Previous Month" if f"{day}" < month else "Next Month").click()
    cell.get_by_role("button").click()


def _close_popover(page):
    page.keyboard.press("Escape")
    page.get_by_role("dialog").wait_for(state="detached")
