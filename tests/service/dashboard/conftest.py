import contextlib
import shutil
import threading

import pytest
import uvicorn
from browsing import assert_fits
from kernelloop.service.api.context import Server
from kernelloop.service.app.access import Access
from kernelloop.service.app.hosting import RunHost
from kernelloop.service.server.app import create_app
from service_harness import TOKEN, eventually, free_port


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/test.db"


@pytest.fixture
def app(gateway):
    service = gateway.service
    with contextlib.closing(RunHost(service)) as host:
        yield create_app(Server(service, Access(service.database, [TOKEN]), host))


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, app):
    """On a phone, as the owner. No page that it leaves may be wider than the window, nor may a table in it."""
    port, faults = free_port(), []
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="critical"))
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    eventually(lambda: server.started)
    page = browser.new_page(base_url=f"http://127.0.0.1:{port}", viewport={"width": 360, "height": 800})
    page.on("pageerror", faults.append)
    page.goto(f"/login?token={TOKEN}")
    yield page
    assert_fits(page)
    page.close()
    server.should_exit = True
    thread.join()
    assert faults == []
