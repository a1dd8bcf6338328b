"""The real Prefect UI in a real browser."""

import io
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from PIL import Image, ImageColor
from playwright.sync_api import expect, sync_playwright
from prefect import flow, task, unmapped
from prefect.runtime import flow_run

from prefect_hpcdask.report import charts
from tests.report import reading
from tests.report.ledgers import AWKWARD, run_named

pytestmark = pytest.mark.browser
ITEMS, KILLERS = 120, (30, 80)
PATIENCE = 90_000  # ms
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture
def visit(api):
    """Open a page of the UI. Call it after the flow has run: Playwright starts an event loop."""
    root = str(api.api_url).removesuffix("/").removesuffix("/api")

    def pages(path, themes=("light",)):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=[ONLY_LOOPBACK, "--no-proxy-server"]
            )
            for theme in themes:
                page = browser.new_page(color_scheme=theme)
                page.set_default_timeout(PATIENCE)
                page.goto(root + path)
                yield theme, page

    return pages


def colours(picture):
    image = Image.open(io.BytesIO(picture.screenshot())).convert("RGB")
    return {colour: pixels for pixels, colour in image.getcolors(image.width * image.height)}


def pixels_near(seen, name):
    wanted = ImageColor.getrgb(name)
    return sum(
        pixels
        for colour, pixels in seen.items()
        if all(abs(a - b) < 30 for a, b in zip(colour, wanted, strict=True))
    )


def rows(page, heading):
    table = page.locator("table", has=page.locator("th", has_text=heading))
    return [row.locator("td").all_inner_texts() for row in table.locator("tbody tr").all()]


def test_the_run_page_shows_the_charts_and_the_true_counts_after_kills(visit, tmp_path):
    from prefect_hpcdask import HPCDaskTaskRunner

    @task
    def count_cells(number, folder):
        mark = Path(folder) / str(number)
        if number in KILLERS and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        if number == 7:
            raise ValueError("tile 7 is empty")

    @flow(task_runner=HPCDaskTaskRunner(workers=3, cluster_kwargs={"threads_per_worker": 1}))
    def survey():
        count_cells.map(range(ITEMS), unmapped(str(tmp_path))).wait()
        return flow_run.id

    run_id = survey()
    kills = len(list(tmp_path.iterdir()))
    assert kills == len(KILLERS)

    for theme, page in visit(f"/v2/runs/flow-run/{run_id}?tab=Artifacts", ("light", "dark")):
        expect(page.get_by_text(f"{ITEMS} of {ITEMS} items (100%)")).to_be_visible(timeout=PATIENCE)
        page.get_by_text(f"{kills} workers lost (crash).").click()
        chart = colours(page.get_by_alt_text("Workers and items over time"))
        timeline = colours(page.get_by_alt_text("Timeline of workers"))
        assert pixels_near(chart, charts.BLUE) > 500 and pixels_near(chart, charts.GREEN) > 500
        assert pixels_near(chart, charts.RED) > 20 and pixels_near(timeline, charts.RED) > 500
        assert (sum(max(chart, key=chart.get)) > 400) == (theme == "light")

        [[joined, retired, lost]] = rows(page, "Joined")
        assert lost == f"{kills} (crash)"
        assert int(joined) == int(retired) + kills and 3 <= int(joined) <= 3 + kills
        assert len(rows(page, "Lost at")) == kills
        [[name, items, *_]] = rows(page, "Batches")
        assert name == "count_cells" and items.startswith(f"{ITEMS - 1} completed, 1 failed")
        expect(page.get_by_text("tile 7 is empty (item 7 of count_cells)")).to_be_visible()


@pytest.mark.parametrize("ui", ["/v2", ""], ids=["v2", "v1"])
def test_names_stay_text_on_the_page(api, report_run, visit, ui):
    [report] = reading.artifacts(api, report_run(run_named(AWKWARD)), key="hpcdask-report")
    for _, page in visit(f"{ui}/artifacts/artifact/{report['id']}"):
        page.get_by_alt_text("Timeline of workers").wait_for()
        [[_, _, _, why, _]] = rows(page, "Lost at")
        assert why == f"crash: {AWKWARD}"
        assert page.locator("td :is(a, b, em), li :is(b, em), a[href*=example]").count() == 0
