import shutil

import pytest

from hpcflow.workflow import write_report

HOSTILE = "<img src=x onerror=document.title=1></script>$$\\\\frac$$"


def test_the_report_in_a_browser(project):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    project.fail(f"""
        sweep: {{x: [0, 1, 2], word: ["{HOSTILE}", plain]}}
        contexts: {{bulk: {{}}, urgent: {{priority: 5}}}}
        steps:
          inverse: {{op: python, call: f.py:inverse, with: {{x: $x}}, context: urgent}}
          length: {{op: python, call: f.py:same, with: {{x: $(len(word))}}}}
          fill: {{op: toy.fill, value: 1}}
          add: {{op: toy.add, array: $fill.field, steps: 3, context: bulk}}
        outputs: {{length.svg: $length, inverse.json: $inverse}}
        """)
    project.file.unlink()
    path = write_report(project.out)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 420, "height": 800})
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert page.title() == "flow: hpcflow report" and not complaints
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.get_by_text("ZeroDivisionError").is_visible()
        assert "<img src=x" in page.inner_text("#result-length")
        assert page.locator("#result-inverse tr").last.inner_text().split() == ["2", "0.5"]
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 4 and min(widths) > 100
        lanes = {
            lane.get_attribute("data-context"): lane.locator(".bar").count() for lane in page.locator(".lane").all()
        }
        assert lanes == {"urgent": 2, "bulk": 1, "default": 3} and "increment" in page.inner_text("#phases")
        page.click("#provenance-add summary")
        assert "toy.add, version 1" in page.inner_text("#provenance-add")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
