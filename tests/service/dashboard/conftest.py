import contextlib
import shutil

import pytest
from kernelloop.service.api.context import Server
from kernelloop.service.app.access import Access
from kernelloop.service.app.hosting import RunHost
from kernelloop.service.server.app import create_app
from service_harness import TOKEN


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
