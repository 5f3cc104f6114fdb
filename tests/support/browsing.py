"""Steps in a browser that the dashboard's tests share."""


def assert_fits(page):
    """On a desktop and on a phone."""
    too_wide = "[...document.querySelectorAll('html, .scroll')].filter(each => each.scrollWidth > each.clientWidth)"
    own = page.viewport_size
    for width in sorted({1280, 360, own["width"]}, key=lambda each: each == own["width"]):
        page.set_viewport_size(own | {"width": width})
        assert page.evaluate(f"{too_wide}.map(each => each.innerText.slice(0, 80))") == [], (page.url, width)


def shown(page, path, selector="main"):
    page.goto(path)
    assert_fits(page)
    return page.locator(selector)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose(page, files):
    chosen = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files.items()]
    page.locator("input[type=file]").set_input_files(chosen)
