"""Does in Chromium what people do around a form: each step is a method of Person. Reads a job on stdin."""

import json
import sys
from html import escape
from urllib.parse import urlsplit

from playwright.sync_api import Error, sync_playwright

PHONE = {"width": 360, "height": 740}
STEP_TIMEOUT_MS = 90_000
CHAT = "https://chat.example.org/"
# The second click comes while the vendor is still being asked.
TWO_CLICKS = "button => { button.click(); setTimeout(() => button.click(), 150) }"


class Person:
    def __init__(self, browser):
        self._browser = browser
        self.new_browser()

    def new_browser(self):
        self._context = self._browser.new_context(viewport=PHONE, ignore_https_errors=True)
        self._context.set_default_timeout(STEP_TIMEOUT_MS)
        self._tabs = [self._context.new_page()]
        self.tab(0)

    def tab(self, number):
        self._page = self._tabs[number]

    def open(self, url):
        self._page.goto(url)

    def click_in_chat(self, url):
        """The link opens in a new tab, from a page of another site."""
        chat, link = self._context.new_page(), f'<a href="{escape(url)}" target="_blank">link</a>'
        chat.route(CHAT, lambda route: route.fulfill(content_type="text/html", body=link))
        chat.goto(CHAT)
        with chat.expect_popup() as popup:
            chat.get_by_role("link").click()
        self._tabs.append(popup.value)
        self.tab(-1)
        self._page.wait_for_load_state()

    def fill(self, label, text):
        self._page.get_by_label(label, exact=True).fill(text)

    def tick(self):
        self._page.get_by_role("checkbox").check()

    def click(self):
        self._page.get_by_role("button").click()

    def submit(self):
        with self._page.expect_navigation():
            self.click()

    def double_click(self):
        # The second click aborts the navigation of the first.
        with self._page.expect_event("load"):
            self._page.get_by_role("button").evaluate(TWO_CLICKS)

    def reload(self):
        self._page.reload()

    def back(self):
        try:
            self._page.go_back()
        except Error as error:
            if "ERR_CACHE_MISS" not in error.message:
                raise
            # Chromium asks whether to post again, and people say yes.
            self._page.wait_for_selector("#main-frame-error")
            self.reload()

    def photograph(self, path):
        self._page.screenshot(path=path, full_page=True)

    def look(self):
        return {
            "heading": self._page.inner_text("h1"),
            "text": self._page.inner_text("body"),
            "has_form": self._page.locator("form").count() == 1,
            "scrolls_sideways": self._page.evaluate("document.documentElement.scrollWidth > innerWidth"),
        }


def main(job):
    # The form's name leads to loopback, and no other name leads anywhere.
    rules = f"--host-resolver-rules=MAP {urlsplit(job['url']).hostname} 127.0.0.1, MAP * ~NOTFOUND"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=job["browser"],
            args=[rules, "--no-proxy-server"],
            ignore_default_args=["--disable-back-forward-cache"],
        )
        person = Person(browser)
        seen = [getattr(person, step)(*arguments) for step, *arguments in job["steps"]]
        print(json.dumps([each for each in seen if each]))


main(json.load(sys.stdin))
