"""Fills in the one-time form in Chromium, as a person on a phone would. Reads a job on stdin."""

import json
import sys
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

PHONE = {"width": 360, "height": 740}
STEP_TIMEOUT_MS = 90_000


def report(page, response):
    return {
        "status": response.status,
        "headers": response.all_headers(),
        "origin": response.request.all_headers().get("origin"),
        "title": page.title(),
        "text": page.inner_text("body"),
        "spoken": page.locator("body").aria_snapshot(),
        "scrolls_sideways": page.evaluate("document.documentElement.scrollWidth > innerWidth"),
    }


def visit(page, job):
    pages = [report(page, page.goto(job["url"]))]
    for script in job.get("tamper", ()):
        page.evaluate(script)
    for attempt in job["attempts"]:
        for label, text in attempt.items():
            page.get_by_label(label, exact=True).fill(text)
        with page.expect_navigation() as navigation:
            page.get_by_role("button").click()
        pages.append(report(page, navigation.value))
    return pages


def main(job):
    # The form's name leads to loopback, and no other name leads anywhere.
    rules = f"--host-resolver-rules=MAP {urlsplit(job['url']).hostname} 127.0.0.1, MAP * ~NOTFOUND"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=job["browser"], args=[rules, "--no-proxy-server"])
        page = browser.new_page(viewport=PHONE, ignore_https_errors=True)
        page.set_default_timeout(STEP_TIMEOUT_MS)
        print(json.dumps(visit(page, job)))


main(json.load(sys.stdin))
