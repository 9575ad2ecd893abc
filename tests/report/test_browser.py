"""The page in real Chromium, opened as a file."""

import os
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from bench import aggregate
from bench.core.backend import Kernel
from tests.results import measured, outcome, write_result, write_sweep

HOSTILE = "</script></svg><img src=x onerror=alert(1)>\"'&amp;{{7*7}}"
OFFLINE = [
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
    "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip
ROWS = "#workload-1 .rows > tbody:visible"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    write_sweep(folder)
    traced = {"kernel_ms": 2.0, "top_kernels": [Kernel(HOSTILE, 1, 1.0)], "flags": [HOSTILE]}
    write_result(
        folder,
        measured(HOSTILE, 1, 1, versions={HOSTILE: HOSTILE}, **traced),
        measured("fast", 2, 2),
        *(outcome(f"bad{n}", status="error", reason=HOSTILE * 9) for n in range(70)),
        workload="x" + HOSTILE,
        model=HOSTILE,
        device=HOSTILE,
    )
    aggregate.main([str(folder), "--output", str(folder / "report.html")])
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "install Chromium, or name it in CHROMIUM; make test does so"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser, report):
    """Fails a test during which it errs, opens a dialog or asks for anything."""
    with browser.new_context(offline=True, viewport={"width": 1366, "height": 768}) as context:
        page, mishaps = context.new_page(), []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda found: mishaps.append(found))
        page.on("request", lambda request: request.url == report or mishaps.append(request.url))
        page.goto(report)
        yield page
    assert mishaps == []


def column(page, number):
    return page.locator(f"{ROWS} > tr:first-child > td:nth-child({number})").all_inner_texts()


def test_the_answer_comes_first_and_all_else_follows(page):
    section = page.locator("#workload-1")
    assert section.locator("h2 + .answer").inner_text().startswith("Fastest\n")
    assert section.locator(".answer").bounding_box()["y"] < 300
    plots = section.locator("[role=img]:visible").all()
    assert [plot.get_attribute("aria-label").partition(":")[0] for plot in plots] == [
        "Time by seq_len", "Memory by seq_len", "Distance from the floor by seq_len",
        "Time", "Time against memory", "Raw samples",
    ]  # fmt: skip
    failures = " ".join(section.locator(".failures").inner_text().split())
    assert "bad wrong At every point: loss errs by 0.4" in failures
    assert "eager oom At seq_len=8192: needs 32 GiB" in failures


def test_another_point_can_be_chosen(page):
    page.get_by_label("The point").select_option("seq_len=2048")
    last = page.locator("#workload-1 [role=img]:visible").last
    assert "seq_len=2048" in last.get_attribute("aria-label")


def test_an_implementation_keeps_its_colour(page):
    chips = page.evaluate(
        """() => [...document.querySelectorAll('.name')]
            .map(name => [name.textContent, getComputedStyle(name.firstChild).backgroundColor])"""
    )
    keys = page.evaluate(
        """() => [...document.querySelectorAll('svg text')].flatMap(text => {
            const before = text.parentNode.previousElementSibling;
            const marker = before?.querySelector(':scope > g > use');
            const isKey = marker && !text.closest('svg').querySelector('[clip-path]')
                .parentNode.parentNode.contains(text);
            return isKey ? [[text.textContent, getComputedStyle(marker).fill]] : [];
        })"""
    )
    colours = {
        name: {c for n, c in chips + keys if n == name} for name in ("eager", "fast", "lean")
    }
    assert [len(found) for found in colours.values()] == [1, 1, 1]
    assert len(set.union(*colours.values())) == 3
    assert sum(name == "fast" for name, _ in keys) >= 10


def test_the_table_sorts_by_number_with_gaps_last(page):
    ranked, heading = column(page, 4), page.locator("#workload-1").get_by_text("median ms").last
    times = sorted(filter(None, ranked), key=float)
    for expected in (times + [""] * 5, times[::-1] + [""] * 5, ranked):
        heading.click()
        assert column(page, 4) == expected


def test_the_table_filters(page):
    section = page.locator("#workload-1")
    section.get_by_label("Filter the rows").fill("EAGER")
    assert column(page, 2) == ["1024", "2048", "4096", "8192"]
    section.get_by_label("Status").select_option("oom")
    assert column(page, 2) == ["8192"]
    section.get_by_label("Status").select_option("")
    section.get_by_label("Filter the rows").fill("winner 2048")
    assert column(page, 1) == ["fast"]
    assert section.locator("output").inner_text() == "1 of 16 rows."


def test_a_long_table_opens_in_pieces(page):
    rows = page.locator("#workload-2 .rows > tbody:visible")
    assert rows.count() == 60
    page.locator("#workload-2 .more").click()
    assert rows.count() == 72


def test_a_row_opens_to_its_command_and_samples(page):
    row = page.locator(ROWS).first
    assert not row.locator("code").is_visible()
    row.get_by_role("button").first.press("Enter")
    assert row.locator("code").inner_text() == "rlsweep only=eager"
    assert row.locator(".samples").inner_text().split()[::4] == ["3.84", "4", "4.16"]


@pytest.mark.parametrize("form", ["svg", "png"])
def test_a_plot_can_be_saved(page, form):
    with page.expect_download() as download:
        page.locator(f"[data-save={form}]").first.click()
    assert download.value.suggested_filename == f"w-time_by_seq_len.{form}"
    content = download.value.path().read_bytes()
    if form == "svg":
        assert "Time by seq_len" in set(ElementTree.fromstring(content).itertext())
    else:
        assert content[1:4] == b"PNG" and len(content) > 20_000


def test_text_stays_text(page):
    section = page.locator("#workload-2")
    section.locator("[aria-expanded]").first.click()
    for part in ("h2", ".answer", ".kernels", ".failures", ".rows"):
        assert HOSTILE in section.locator(part).inner_text()
    assert HOSTILE in page.title()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


@pytest.mark.parametrize("width", [360, 1366])
def test_nothing_runs_off_the_screen(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.locator("#workload-2 [aria-expanded]").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for part in ("svg:visible", ".command:visible"):
        box = page.locator(part).first.bounding_box()
        assert box["width"] > 280 and box["x"] + box["width"] <= width


def test_without_scripts_everything_shows(browser, report):
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.goto(report)
        for part in ("figure", ".command"):
            assert page.locator(f"{part}:visible").count() == page.locator(part).count() > 10
