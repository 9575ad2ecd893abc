"""The page in real Chromium, opened as a file."""

import os
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

from bench import aggregate
from bench.core.backend import Kernel
from tests.results import measured, outcome, write_result, write_sweep

HOSTILE = "</script></svg><img src=x onerror=alert(1)>\"'&amp;{{7*7}}"
OFFLINE = [
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
    "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip
ROWS = "#workload-1 .rows > tbody:visible"
WIDE, HOSTILE_SECTION = "#workload-2", "#workload-3"
# The labels of a section's cells that show, and of those among them that are cut off.
SHOWN_AND_CUT = """section => {
    const frame = section.querySelector('.frame').getBoundingClientRect();
    const row = section.querySelector('tbody').rows[0];
    const cells = [...row.cells].filter(cell => cell.checkVisibility());
    const isCut = cell => cell.getBoundingClientRect().right > frame.right
        || cell.scrollWidth > cell.clientWidth + 1;
    const labelOf = cell => cell.dataset.label ?? cell.innerText;
    return [cells.map(labelOf), cells.filter(isCut).map(labelOf)];
}"""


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
        device="z" + HOSTILE,
        shown={"description": HOSTILE, "glossary": {"seq_len": HOSTILE, "median_ms": HOSTILE}},
    )
    wide = {f"a_long_metric_{n}": 1909.5 for n in range(20)}
    for name in ("graph", "flash_attn_graph"):
        row = measured(name, 1909, 1, metrics=wide, flags=["throttled"])
        write_result(folder, row, workload="y", shown={"tables": [list(wide)]}, seq_len=8192)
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
    assert section.locator(".answer").inner_text().startswith("Fastest\n")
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


def test_the_filter_takes_whole_names_and_keys(page):
    section, both = page.locator(WIDE), ["flash_attn_graph", "graph"]
    for typed, expected in {
        "graph": ["graph"], "attn": ["flash_attn_graph"], "*graph": both, "gra": both,
        "seq_len=8192": both, "seq_len = 8K": both, "seq_len=819": [], "size=8192": [],
        "implementation!=graph": ["flash_attn_graph"], "throttled graph": ["graph"], "(": [],
    }.items():  # fmt: skip
        section.get_by_label("Filter the rows").fill(typed)
        found = section.locator(".rows > tbody:visible .name").all_text_contents()
        assert (typed, sorted(found)) == (typed, expected)
    page.locator("#workload-1").get_by_label("Filter the rows").fill("seq_len=2048,8k fast")
    assert column(page, 2) == ["2048", "8192"]


def test_after_back_the_controls_match_what_shows(page, report):
    section = page.locator("#workload-1")
    page.get_by_label("The point").select_option("seq_len=2048")
    section.get_by_label("Filter the rows").fill("eager")
    section.get_by_label("Status").select_option("oom")
    page.goto("about:blank")
    page.go_back()
    expect(section.get_by_label("Filter the rows")).to_have_value("eager")
    expect(page.locator(ROWS)).to_have_count(1)
    expect(page.get_by_label("The point")).to_have_value("seq_len=2048")
    assert "seq_len=2048" in section.locator("[role=img]:visible").last.get_attribute("aria-label")


def test_a_long_table_opens_in_pieces(page):
    rows = page.locator(f"{HOSTILE_SECTION} .rows > tbody:visible")
    assert rows.count() == 60
    page.emulate_media(media="print")
    assert rows.count() == 72
    page.emulate_media(media="screen")
    page.locator(f"{HOSTILE_SECTION} .more").click()
    assert rows.count() == 72


def test_a_row_opens_to_its_command_and_samples(page):
    row = page.locator(ROWS).first
    assert not row.locator("code").is_visible()
    row.get_by_role("button").first.press("Enter")
    assert row.locator("code").inner_text() == "rlsweep hardware=single_gpu only=eager"
    assert row.locator(".samples").inner_text().split()[::4] == ["3.84", "4", "4.16"]


def test_copied_turns_back_into_copy(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    row = page.locator(ROWS).first
    row.get_by_role("button").first.click()
    (button := row.locator("[data-copy]")).click()
    expect(button).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == row.locator("code").inner_text()
    expect(button).to_have_text("Copy")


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
    section = page.locator(HOSTILE_SECTION)
    section.locator("[aria-expanded]").first.click()
    for part in ("h2", ".answer", ".kernels", ".failures", ".rows", ".description", ".terms"):
        assert HOSTILE in section.locator(part).inner_text()
    assert HOSTILE in page.title()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


@pytest.mark.parametrize("width", [360, 1366])
def test_nothing_runs_off_the_screen(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.locator(f"{HOSTILE_SECTION} [aria-expanded]").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for part in ("svg:visible", ".command:visible"):
        box = page.locator(part).first.bounding_box()
        assert box["width"] > 280 and box["x"] + box["width"] <= width


@pytest.mark.parametrize("view", [360, 800, 1366, "print"])
def test_every_figure_can_be_seen_whole(page, view):
    section = page.locator(WIDE)
    labels = section.locator("tbody").first.locator("[data-label]")
    unseen = set(labels.evaluate_all("cells => cells.map(cell => cell.dataset.label)"))
    page.set_viewport_size({"width": 700 if view == "print" else view, "height": 700})
    page.emulate_media(media="print" if view == "print" else "screen")
    page.evaluate("new Promise(requestAnimationFrame)")
    while unseen:
        shown, cut = section.evaluate(SHOWN_AND_CUT)
        assert (cut, "median ms" in shown, "throttled" in " ".join(shown)) == ([], True, True)
        assert unseen & set(shown)
        unseen -= set(shown)
        if view == 360:
            section.locator("[aria-expanded]").first.click()
        elif unseen:
            section.get_by_role("button", name=f"{len(unseen)} more column").click(timeout=5000)


def test_without_scripts_everything_shows(browser, report):
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.goto(report)
        for part in ("figure", ".command"):
            assert page.locator(f"{part}:visible").count() == page.locator(part).count() > 10
