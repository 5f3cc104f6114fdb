"""Steps in a browser that the dashboard's tests share."""


def assert_fits(page):
    too_wide = "[...document.querySelectorAll('html, .scroll')].filter(each => each.scrollWidth > each.clientWidth)"
    assert page.evaluate(f"{too_wide}.map(each => each.innerText.slice(0, 80))") == [], page.url


def shown(page, path, selector="main"):
    page.goto(path)
    assert_fits(page)
    return page.locator(selector)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose(page, files):
    chosen = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files.items()]
    page.locator("input[type=file]").set_input_files(chosen)
