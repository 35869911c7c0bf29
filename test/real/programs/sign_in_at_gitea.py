"""People open their links in Chromium and sign in at Gitea, each in a browser of their own.

A visit with `forwarded` takes the vendor's address from one browser to another.
"""

import json
import sys

from playwright.sync_api import sync_playwright

PHONE = {"width": 360, "height": 600}
STEP_TIMEOUT_MS = 90_000


def new_page(browser):
    page = browser.new_page(viewport=PHONE, ignore_https_errors=True, java_script_enabled=False)
    page.set_default_timeout(STEP_TIMEOUT_MS)
    return page


def report(page, picture=None):
    page.wait_for_load_state()
    if picture:
        page.screenshot(path=picture, full_page=True)
    return {
        "url": page.url,
        "text": page.inner_text("body"),
        "code": "".join(page.locator("code#confirmation").all_inner_texts()),
        "scrolls_sideways": page.evaluate("document.documentElement.scrollWidth > innerWidth"),
    }


def visit(browser, job, link, user, button="#authorize-app", forwarded=False):
    pictures = (f"{job['pictures']}/{user}-{step}.png" for step in ("link", "vendor", "code"))
    page = new_page(browser)
    page.goto(link)
    first = report(page, next(pictures))
    if forwarded:
        address, page = page.get_attribute("a#continue", "href"), new_page(browser)
        page.goto(address)
    else:
        page.click("a#continue")
    page.fill("#user_name", user)
    page.fill("#password", job["password"])
    page.press("#password", "Enter")
    page.wait_for_selector(button)
    report(page, next(pictures))
    page.click(button)
    page.wait_for_url("**/creds/oauth/callback?*")
    return {"first": first, "last": report(page, next(pictures))}


def main(job):
    # The box's name leads to loopback, and no other name leads anywhere.
    rules = f"--host-resolver-rules=MAP {job['domain']} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=job["browser"], args=[rules, "--no-proxy-server"])
        print(json.dumps([visit(browser, job, **each) for each in job["visits"]]))


main(json.load(sys.stdin))
