"""The report as a reader meets it: links, widths, dark mode and print."""

import shutil
import subprocess

import pytest
from report_pages import get_full_result, get_incident_result, get_search_result

FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip
EXPAND_ALL = """document.querySelectorAll("details").forEach(
    details => details.open = !details.querySelector(":scope > * > .figures"))"""
# Only the details element around an alert is opened by hand. Its link must open the one around its chart.
FOLLOW_LINKS = """async messages => {
    const rows = [...document.querySelectorAll(".alerts tr")], followed = [];
    for (const message of messages) {
        const row = rows.find(row => row.textContent.includes(message));
        document.querySelectorAll("details").forEach(details => details.open = details.contains(row));
        row.querySelector("a").click();
        await new Promise(requestAnimationFrame);
        const panel = document.querySelector(".panel:target"), plot = panel.querySelector(".plot");
        followed.push({
            id: panel.id,
            title: panel.querySelector("h3").textContent,
            isInView: plot.checkVisibility() && Math.abs(panel.getBoundingClientRect().top) < innerHeight,
            lines: plot.querySelectorAll("path.line.first").length,
            periods: [...plot.querySelectorAll(".period")].map(period => period.className),
        });
    }
    return followed;
}"""
FIND_LAYOUT_FAULTS = """() => {
    const boxes = (root, query) => [...root.querySelectorAll(query)].map(e => e.getBoundingClientRect());
    const faults = [], page = document.documentElement;
    if (page.scrollWidth > page.clientWidth) faults.push("the page scrolls sideways");
    for (const figure of document.querySelectorAll("figure")) {
        const labels = boxes(figure, ".x span").filter(box => box.width).sort((a, b) => a.left - b.left);
        const title = figure.querySelector("figcaption").textContent;
        if (!labels.length) faults.push("no labels: " + title);
        if (labels.some((box, i) => i && box.left < labels[i - 1].right + 2)) faults.push("labels touch: " + title);
        if (labels.some(box => box.left < 0 || box.right > page.clientWidth)) faults.push("a label is cut: " + title);
    }
    return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def open_report(tab, tmp_path):
    def open_page(markup):
        (tmp_path / "report.html").write_text(markup, encoding="utf-8")
        tab.emulate_media(media="null", color_scheme="null")
        tab.set_viewport_size({"width": 1280, "height": 800})
        tab.goto((tmp_path / "report.html").as_uri())
        return tab

    return open_page


@pytest.mark.parametrize(
    ("job", "kinds"), [(get_incident_result, 5), (get_search_result, 1)], ids=["every kind", "a subgroup"]
)
def test_each_alert_leads_to_a_chart_of_its_series_and_segment(open_report, job, kinds):
    result = job()
    assert len({alert["kind"] for alert in result.alerts}) == kinds
    page = open_report(result.to_html())
    followed = page.evaluate(FOLLOW_LINKS, [alert["message"] for alert in result.alerts])
    for alert, panel in zip(result.alerts, followed):
        assert panel["isInView"] and panel["lines"] == 1, alert["message"]
        assert ("period closed" if alert["until"] else "period open") in panel["periods"], alert["message"]
        assert alert["segment"] == "all" or alert["segment"] in panel["title"]
    assert len({panel["id"] for panel in followed}) == len(
        {(record["series"], record["segment"]) for record in result.alerts}
    )


def test_a_link_in_a_notebooks_frame_stays_in_the_frame(open_report):
    page = open_report(f'<meta charset="utf-8">{get_search_result()._repr_html_()}')
    frame = page.frame_locator("iframe")
    frame.get_by_text("See the chart").first.click()
    frame.locator(".panel:target .plot").first.wait_for(state="visible", timeout=5000)
    assert frame.locator(".verdict").count() == 1


def test_the_page_and_its_labels_fit_every_width_and_the_printed_page(open_report):
    page = open_report(get_full_result().to_html())
    page.evaluate(EXPAND_ALL)
    for width, media in [*((width, "screen") for width in (320, 580, 768, 1280)), (688, "print")]:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FIND_LAYOUT_FAULTS) == [], width


def test_the_page_follows_dark_mode_on_a_screen_and_never_in_print(open_report):
    page = open_report(get_search_result().to_html())

    def get_lightness(**media):
        page.emulate_media(**media)
        return page.evaluate("""[getComputedStyle(document.documentElement).backgroundColor,
            getComputedStyle(document.querySelector("path.first")).stroke].map(colour => +colour.match(/\\d+/)[0])""")

    paper, line = get_lightness(color_scheme="dark")
    assert paper < 50 and line > 120
    assert get_lightness(color_scheme="dark", media="print") == get_lightness(color_scheme="light", media="screen")


def test_the_first_printed_page_stands_alone_and_every_page_names_its_subject(open_report, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on PATH")
    open_report(get_incident_result().to_html()).pdf(path=tmp_path / "report.pdf", format="A4")
    process = subprocess.run(["pdftotext", tmp_path / "report.pdf", "-"], capture_output=True, text=True, check=True)
    pages = [" ".join(page.split()) for page in process.stdout.split("\f")[:-1]]
    assert all(text in pages[0] for text in ("Degraded", "Sensitivity", "Specificity", "Mean of lab"))
    assert all("Sepsis 3" in page and "label is Yes" in page and "2021-12-31" in page for page in pages)
    assert "Unrecognised" in " ".join(pages) and "Figures by month" not in " ".join(pages)
