"""The dashboard in headless Chromium, against a server that really judges."""

import zipfile

import pytest
from service_harness import PROBLEM, candidate
from tiny_studies import workload_source

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PATIENCE_MS = 240_000
HTML = "<img src=x onerror=document.title=1><script>document.title=1</script></textarea>"


@pytest.fixture
def page(browser, server):
    """Logged in by the link that `serve` printed. It may make no outside request, and log no error but a 409."""
    page, faults = browser.new_page(base_url=server.url), []
    page.on(
        "console", lambda message: message.type == "error" and "409" not in message.text and faults.append(message.text)
    )
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(next(word for word in server.output.split() if "/login?token=" in word))
    expect(page).to_have_url("/")
    yield page
    page.close()
    assert faults == []


def submit(page, source):
    """Returns the verdict's sentence, which arrives without the page being loaded again."""
    page.get_by_label("Source", exact=True).fill(source)
    with page.expect_navigation():
        page.get_by_role("button", name="Submit").click()
    page.evaluate("window.sameDocument = true")
    expect(page.locator("#headline .badge:not(.busy)")).to_be_visible(timeout=PATIENCE_MS)
    assert page.evaluate("window.sameDocument")
    return page.locator("#headline")


def test_from_a_failure_with_html_in_it_to_an_export(page):
    page.get_by_role("link", name="Problems").click()
    page.get_by_role("link", name="relu").click()
    broken = candidate(f'int("{HTML}")', note=HTML)
    expect(submit(page, broken)).to_contain_text("It failed while running.")
    expect(page.locator("#feedback")).to_contain_text(HTML)
    expect(page.locator("#L3")).to_contain_text(HTML)
    expect(page.locator("#L8.faulty + .diagnostic")).to_contain_text("ValueError")
    expect(page.locator("main img, main script")).to_have_count(0)
    expect(page).to_have_title("runtime error: relu · kernelloop")

    page.get_by_role("link", name="Edit and resubmit").click()
    expect(page.get_by_label("Source", exact=True)).to_have_value(broken)
    expect(submit(page, candidate(note=HTML))).to_contain_text("Correct")
    expect(page.locator("#timing circle").first).to_be_visible()
    page.get_by_role("link", name="Diff").click()
    expect(page.locator("#diff .removed")).to_contain_text(HTML)
    expect(page.locator("#diff .added")).to_contain_text("x.clamp(min=0) + 1")
    expect(page.locator("#diff")).to_be_in_viewport()

    with page.expect_download() as download:
        page.get_by_role("link", name="Export").click()
    assert zipfile.ZipFile(download.value.path()).read("relu_kernel/kernel.py").decode() == candidate(note=HTML)

    page.get_by_role("link", name="Attempts", exact=True).click()
    for box in page.get_by_role("checkbox").all()[:2]:
        box.check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#diff .added")).to_have_count(1)

    page.set_viewport_size({"width": 360, "height": 700})
    for path in (page.url, page.locator("#pair h2 a").first.get_attribute("href"), "/", "/attempts", "/problems/relu"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_following_a_run_and_stopping_it_by_keyboard(page):
    page.goto("/problems/relu")
    page.get_by_label("Most attempts").fill("50")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("Run on relu")
    page.get_by_role("button", name="Stop the run").focus()
    expect(page.locator(".history circle").first).to_be_visible(timeout=PATIENCE_MS)
    expect(page.locator(".tree tbody tr").first).to_contain_text("torch.compile")
    # The button has been replaced by now, along with the running time beside it.
    expect(page.get_by_role("button", name="Stop the run")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("h1 .badge")).to_have_text("stopped", timeout=PATIENCE_MS)
    expect(page.locator("#summary .notice")).to_contain_text("stopped", ignore_case=True)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1 .badge")).to_have_text("running")
    page.get_by_role("button", name="Stop the run").click()
    expect(page.locator("h1 .badge")).to_have_text("stopped", timeout=PATIENCE_MS)


def add_problem(page, name, source):
    page.goto("/problems")
    page.get_by_role("link", name="Add a problem").click()
    page.get_by_label("Name").fill(name)
    page.get_by_label("Source", exact=True).fill(source)
    page.get_by_role("button", name="Add the problem").click()


def test_a_reference_that_fails_is_shown_at_its_line_and_can_be_mended(page):
    add_problem(page, "mine", PROBLEM.replace("torch.relu(x)", "torch.rellu(x)"))
    expect(page.locator("#L6.faulty + .diagnostic")).to_contain_text("rellu", timeout=PATIENCE_MS)
    page.get_by_role("link", name="Edit as a new version").click()
    page.get_by_label("Source", exact=True).fill(PROBLEM.replace("+ 1", "+ 2"))
    page.get_by_role("button", name="Add the problem").click()
    page.get_by_label("Add it as version 2").check()
    page.get_by_role("button", name="Add the problem").click()
    expect(page.locator("#audit")).to_contain_text("The audit found no fault", timeout=PATIENCE_MS)


def test_a_fill_on_a_constant_problem_is_marked_and_does_not_lead(page, server):
    constant = PROBLEM.replace("torch.relu(x) + 1", "(x @ x).softmax(1).sum(1).round()")
    server.http.post("/v1/problems", json={"name": "constant", "source": constant}).raise_for_status()
    page.goto("/problems/constant")
    expect(submit(page, candidate("torch.ones(32)"))).to_contain_text("so could a wrong kernel")
    page.goto("/problems/constant")
    expect(page.locator("#standing")).to_contain_text("This problem is weak")
    expect(page.locator("#leaderboard .badge")).to_have_text("weak")
    expect(page.locator("#audit")).not_to_contain_text("Not audited")
    page.goto("/")
    expect(page.locator("#leaders td", has_text="constant")).to_have_count(0)
    expect(page.locator("#leaders")).to_contain_text("could pass them: constant")


def test_a_workload_that_raises_shows_its_cause_and_next_steps_at_both_widths(page, server):
    source = "import torch\nget_model = torch.nn.Tanh\ndef run(model):\n    model(torch.ones(2)).sum().backward()\n"
    workload = server.http.post("/v1/problems", json={"name": "raises", "source": workload_source() + source}).json()
    page.goto(f"/problems/{workload['id']}")
    page.get_by_label("Most attempts").fill("7")
    page.get_by_role("button", name="Optimize").click()
    expect(page.locator("#standing pre")).to_contain_text("tick the setting “Backward”", timeout=PATIENCE_MS)
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.get_by_role("link", name="Edit the workload")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_role("link", name="Try other settings").click()
    expect(page.get_by_label("Most attempts")).to_have_value("7")
    page.get_by_text("More settings").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
