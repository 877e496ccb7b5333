"""The page by keyboard, and under axe-core's checks for WCAG 2.2 AA."""

from pathlib import Path

from playwright.sync_api import expect
from reading import box, resize, subjects, switch_to, unfold_all

AXE = Path(__file__).resolve().parents[2] / "target/env/node/lib/node_modules/axe-core/axe.min.js"
RUN_AXE = """async () => {
    const tags = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"];
    const {violations} = await axe.run({runOnly: tags, resultTypes: ["violations"]});
    return violations.map(it => [it.id, it.nodes.length, it.nodes[0].html.slice(0, 200), it.nodes[0].failureSummary]);
}"""
# Rows that are all alike take axe long, and tell it nothing new.
REPEATS = "tbody tr:nth-child(n + 16), .stack li:nth-child(n + 9)"
# What is wrong with the element that has the focus, if anything.
JUDGE_FOCUS = """() => {
    const element = document.activeElement;
    const shown = element.matches(".choice input") ? element.nextElementSibling : element;
    const {outlineStyle, outlineWidth} = getComputedStyle(shown);
    const {left, right, top, bottom} = shown.getClientRects()[0];
    const above = document.elementFromPoint((left + right) / 2, (top + Math.min(bottom, innerHeight)) / 2);
    if (outlineStyle === "none" || parseFloat(outlineWidth) < 2) return "no ring: " + element.outerHTML;
    if (!shown.contains(above) && !above?.contains(shown)) return "covered: " + element.outerHTML;
}"""
CONTROLS = "a, button, select, summary, input:not([type=radio]), :checked[type=radio], [tabindex='0']"


def accessible(page):
    """Each kind of subject, with everything unfolded and a search in the graph."""
    resize(page, 1024)
    page.evaluate(AXE.read_text())
    for key in [*subjects(page)][:2]:
        switch_to(page, key)
        unfold_all(page)
        if page.is_visible("#flame"):
            page.fill("[name=search]", "module")
        page.evaluate("scrollTo(0, 0); new Promise(requestAnimationFrame)")
        page.eval_on_selector_all(REPEATS, "all => all.forEach(it => it.remove())")
        faults = page.evaluate(RUN_AXE)
        assert not faults, (key, faults)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it scrolls sideways"


def tab_reaches_everything(page):
    resize(page, 1024)
    wanted = f"[...document.querySelectorAll({CONTROLS!r})].filter(it => it.checkVisibility() && !it.disabled)"
    for index in range(page.evaluate(f"(window.wanted = {wanted}).length")):
        page.keyboard.press("Tab")
        assert page.evaluate(f"document.activeElement === wanted[{index}]"), page.evaluate(f"wanted[{index}].outerHTML")
        assert not page.evaluate(JUDGE_FOCUS), page.evaluate(JUDGE_FOCUS)
    assert index > 20


def keyboard(page):
    """On the stored recording of two GPUs."""
    resize(page, 1024)
    page.focus("#subject")
    page.keyboard.press("ArrowDown")
    expect(page.locator("h1")).to_contain_text("cuda:0")
    link = page.get_by_text("Show it in the flame graph").first
    link.focus()
    page.keyboard.press("Enter")
    expect(page.locator("#flame h2")).to_be_focused()

    page.locator(".box").first.focus()
    for key in ("ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
        assert not page.evaluate(JUDGE_FOCUS)
    name = page.inner_text(":focus")
    page.keyboard.press("Space")
    expect(page.locator(".box").first).to_have_text(name)
    panel, controls, top = (
        it.bounding_box() for it in (page.locator("#panel"), page.locator("#copy-link"), box(page, ""))
    )
    assert controls["y"] + controls["height"] <= panel["y"] <= top["y"] - panel["height"]
    page.evaluate("history.go(-2)")
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()

    page.get_by_text("Segments and blocks", exact=True).focus()
    for key in ("Enter", "Tab", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".segments div").nth(1).locator("i").nth(1)).to_be_focused()
    expect(page.locator("details[open] .readout")).to_contain_text("2.00 MiB in use")
