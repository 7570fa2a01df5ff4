"""What the tests of the pages share."""

from playwright.sync_api import expect

NO_SERVER = "The server has stopped, failed or is still starting. Check its log, start it again if need be"
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
}
WRONG_KEYS = ("wrong", "open  sesame", "“open sesame”")

expect.set_options(timeout=30_000)


def focused(page):
    return page.evaluate("document.activeElement.id")


def status(page):
    return page.get_by_role("status")


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
