import shutil
import time
import urllib.request

import distributed
import pytest
from prometheus_client.parser import text_string_to_metric_families

import hpcflow
from hpcflow.cluster import local_cluster
from hpcflow.contexts import annotate

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: "/contexts" in page.url and errors.append(error))
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def served():
    with local_cluster(2, device="cpu") as client:
        context = hpcflow.context("bulk", client=client, workers=2, weight=3)
        hpcflow.context(MARKUP, client=client, parent="bulk", paused=True)
        with annotate("bulk", flops=1e9):
            client.gather(client.map(time.sleep, [0.05] * 8, pure=False))
        with annotate(MARKUP):
            waiting = client.map(abs, range(5))
        context.advertise(7, 2)
        yield client
        del waiting


def test_the_page_is_in_the_menu_and_follows_the_contexts(served, page):
    page.goto(served.dashboard_link)
    page.get_by_role("link", name="Contexts").click()
    bulk, child = (page.locator("#contexts tbody tr").nth(k).locator("td") for k in (1, 2))
    expect(bulk.nth(10)).to_have_text("8")
    expect(bulk.nth(15)).to_have_text("7 / 2")
    expect(child.nth(8)).to_have_text("5")
    expect(page.locator("#resizes")).to_contain_text("its minimum is 2")
    for address in served.nthreads():
        expect(
            page.locator("#timeline .served title", has_text=f"bulk on {address.split('//')[1]}").first
        ).to_be_attached()

    hpcflow.contexts.Context(MARKUP, served).resume()
    expect(child.nth(10)).to_have_text("5")
    expect(child.nth(0)).to_have_text(MARKUP)
    expect(page.locator("#legend")).to_contain_text(MARKUP)
    assert page.locator("#contexts-page img").count() == 0 and page.title() == "Dask: Contexts"

    with annotate("bulk", flops=1e9):
        steady = served.map(time.sleep, [0.1] * 60, pure=False)
    expect(bulk.nth(12)).to_contain_text("GFlop/s")
    served.cancel(steady)


def test_any_clusters_dashboard_gains_the_page(page):
    options = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "scheduler_kwargs": {"http_prefix": "/team"}}
    with (
        distributed.LocalCluster(1, processes=False, protocol="tcp", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        hpcflow.context("mine", client=client),
    ):
        page.goto(f"http://127.0.0.1:{cluster.scheduler.http_server.port}/team/workers")
        page.get_by_role("link", name="Contexts").click()
        expect(page.locator("#contexts")).to_contain_text("mine")
    expect(page.locator("#offline")).to_be_visible()


def test_prometheus_has_the_counters_beside_dasks(served):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(served.dashboard_link.replace("/status", "/metrics")) as answer:
        families = list(text_string_to_metric_families(answer.read().decode()))
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    counters = hpcflow.contexts.Context(MARKUP, served).status().counters
    assert values["hpcflow_context_submitted_tasks_total", MARKUP] == counters.submitted_tasks == 5
    assert values["hpcflow_context_finished_flops_total", "bulk"] >= 8e9
    assert values["hpcflow_context_workers", "bulk", "cpu"] == 2
    assert values["hpcflow_context_iteration", "bulk", "0"] == 7
    assert any(name.startswith("dask_scheduler") for name, *_ in values)
