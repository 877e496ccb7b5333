"""Drives a report in Chromium. Usage: page.py CHECK FILE [ARGUMENT...]

Every check also fails on a network request, a console error or a dialog.
"""

import json
import re
import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}

# For each box: its edges, the edges of its text, that text, and its label.
MEASURE = """([boxes, shape]) => [...document.querySelectorAll(boxes)].map(box => {
    const edges = rect => [rect.left, rect.top, rect.right, rect.bottom];
    const range = document.createRange();
    range.selectNodeContents(box);
    const texts = [...box.querySelectorAll("text")];
    const pieces = shape ? texts.map(text => text.getBoundingClientRect()) : [...range.getClientRects()];
    return {
        edges: edges((shape ? box.querySelector(shape) : box).getBoundingClientRect()),
        pieces: pieces.map(edges),
        text: shape ? texts.map(text => text.textContent).join("") : box.textContent,
        label: box.getAttribute("aria-label"),
    };
})"""


def size_in(text):
    number, unit = re.search(r"([\d.]+) ([KMGT]?i?B)\b", text).groups()
    return float(number) * UNITS[unit]


def total(page):
    return size_in(page.inner_text("#flame-title").split("): ")[1])


def box(page, text):
    return page.locator(".box.labelled", has_text=text).first


def choose(page, name, value):
    page.locator(f"label:has([name={name}][value={value}])").click()


def drag(page, start, end):
    """Between two shares of the recording's length."""
    page.locator("#chart").scroll_into_view_if_needed()
    area = page.locator("#chart .grid").first.bounding_box()
    page.mouse.move(area["x"] + start * area["width"], area["y"] - 10)
    page.mouse.down()
    page.mouse.move(area["x"] + end * area["width"], area["y"] - 10)
    page.mouse.up()


def assert_whole_labels(boxes, keys):
    width = boxes[0]["edges"][2] - boxes[0]["edges"][0]
    for index, one in enumerate(boxes):
        left, top, right, bottom = one["edges"]
        for piece in one["pieces"]:
            inside = piece[0] > left - 1 and piece[1] > top - 1 and piece[2] < right + 1 and piece[3] < bottom + 1
            assert inside, f"clipped: {one}"
        assert not one["text"].endswith(("…", "..")), one
        if right - left >= 0.0101 * width:
            is_key = one["text"] in keys
            assert one["text"] and not (is_key and right - left >= 0.0501 * width), f"not named: {one}"
            name = (keys[one["text"]] if is_key else one["text"]).split()
            assert not one["label"] or one["label"].rsplit(",", 1)[0].split() == name, f"not whole: {one}"
        for other in (other["edges"] for other in boxes[:index]):
            overlap = min(right, other[2]) - max(left, other[0]), min(bottom, other[3]) - max(top, other[1])
            assert min(overlap) < 1, f"overlap: {one} {other}"


def assert_page_labels(page):
    keys = page.eval_on_selector_all("#keys li", "all => all.map(it => [...it.children].map(it => it.textContent))")
    boxes = page.evaluate(MEASURE, [".box", None])
    assert_whole_labels(boxes, dict(keys))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it scrolls sideways"
    return boxes


def labels(page, fewest="9"):
    for width in (1366, 1024):
        page.set_viewport_size({"width": width, "height": 768})
        for view in ("live", "peak", "allocated"):
            choose(page, "view", view)
            assert len(assert_page_labels(page)) >= int(fewest)
    for switch in ("every", "inverted"):
        page.check(f"[name={switch}]")
        assert_page_labels(page)


def still_image(page, fewest_keys="0"):
    entries = "all => all.map(it => [...it.querySelectorAll('text')].map(it => it.textContent))"
    keys = {key: "".join(lines) for key, *lines in page.eval_on_selector_all(".entry", entries)}
    boxes = page.evaluate(MEASURE, [".frame", "rect"])
    assert len(boxes) >= 9 and len(keys) >= int(fewest_keys), (len(boxes), keys)
    assert_whole_labels(boxes, keys)


def controls(page):
    """On the stored recording of training.py."""
    line = "21"  # The one that keeps a graph.
    assert f"training.py:{line}" in page.inner_text("h1")
    card = page.locator(".finding").first
    expect(card.locator("pre").first).to_contain_text("# keeps the graph")
    card.get_by_text("Evidence").click()
    expect(card.locator(".stack")).to_contain_text("aten::tanh")
    card.get_by_text("Show it in the flame graph").click()
    expect(page.locator("#flame-title mark")).to_be_in_viewport()
    assert size_in(page.inner_text("#flame-title mark")) > 0.8 * total(page)
    page.fill("[name=search]", "")

    first, last = box(page, "validate").bounding_box(), box(page, "posix_memalign").bounding_box()
    assert first["y"] < box(page, "aten::tanh").bounding_box()["y"] < last["y"] < first["y"] + 500, "not on one screen"
    held, folded = total(page), page.locator(".box").count()
    page.check("[name=every]")
    assert page.locator(".box").count() > 2 * folded and total(page) == held
    page.uncheck("[name=every]")

    choose(page, "view", "allocated")
    allocated = total(page)
    assert allocated > 2 * held and "requested" in page.inner_text("#flame-title")
    box(page, "train_step").click()
    zoomed = page.inner_text(".box >> nth=0")
    assert zoomed.startswith("train_step") and "/srv/app/training.py" in page.inner_text("#panel")
    expect(page.locator("#panel")).to_be_in_viewport(ratio=1)
    page.click("#copy-frame")
    expect(page.locator("#copy-frame")).to_have_text("Copied")
    assert "/training.py:" in page.evaluate("navigator.clipboard.readText()")

    page.click("#copy-link")
    expect(page.locator("#copy-link")).to_have_text("Copied")
    link = page.evaluate("navigator.clipboard.readText()")
    page.click("#breadcrumbs button >> nth=0")
    assert page.inner_text(".box >> nth=0") == "everything"
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator(".box").first).to_have_text(zoomed)
    assert total(page) == allocated

    page.locator(".box").first.focus()
    for key in ("Escape", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text(".box >> nth=0") == zoomed
    page.keyboard.press("/")
    page.keyboard.type("aten::")
    assert page.locator(".box.found").count() > 0 and page.input_value("[name=search]") == "aten::"

    page.check("[name=inverted]")
    assert page.inner_text(".box >> nth=1") == "posix_memalign"
    for split in ("thread", "process"):
        page.select_option("[name=split]", split)
        assert re.match(r"thread \d+|training.py \(pid", page.inner_text(".box >> nth=1"))

    page.click("[data-sort=live]")
    top_line = page.locator("#line-rows tr").first
    assert top_line.locator(".line").inner_text() == line and size_in(top_line.inner_text()) > 0.8 * held
    parts = []
    for start, end in ((0.001, 0.5), (0.5, 0.999)):
        drag(page, start, end)
        parts.append(total(page))
    assert max(parts) < 0.9 * allocated and 0.98 * allocated < sum(parts) < 1.15 * allocated, (parts, allocated)
    drag(page, 0.001, 0.5)
    assert 0 < size_in(top_line.inner_text()) < 0.85 * held
    page.click("#whole-time")
    page.fill("#from", str(float(page.input_value("#to")) / 2))
    page.keyboard.press("Enter")
    assert total(page) < 0.9 * allocated
    page.go_back()
    expect(page.locator("#whole-time")).to_be_disabled()

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def spike(page, function, where):
    """A spike at this share of the time is drawn at full height, and a range around it finds its maker."""
    band, axis = (page.locator(f"#chart {part}").first.bounding_box() for part in (".band", ".grid >> nth=2"))
    assert band["y"] < axis["y"] + 8 and band["height"] > 40
    choose(page, "view", "peak")
    drag(page, float(where) - 0.1, float(where) + 0.1)
    assert box(page, function).bounding_box()["width"] > 0.5 * page.locator("#boxes").bounding_box()["width"]
    choose(page, "view", "live")
    assert page.locator(".box", has_text=function).count() == 0


def text_stays_text(page, text):
    page.fill("[name=search]", text)
    box(page, text).click()
    for part in ("#panel", "#breadcrumbs", "#lines", "#verdict"):
        assert text in page.text_content(part), part
    assert page.locator("img").count() == 0
    assert_page_labels(page)


def empty(page, reason):
    assert reason in page.inner_text("#empty") and not page.is_visible("#lines")
    assert page.is_checked("[value=holders]") and page.is_disabled("[value=live]")


def speed(page):
    """Prints times, and judges only that the page answers."""

    def timed(action):
        began = time.perf_counter()
        action()
        page.evaluate("new Promise(requestAnimationFrame)")
        return round(time.perf_counter() - began, 3)

    def zoom():
        page.evaluate("[...document.querySelectorAll('.box.labelled')].at(8).click()")

    def change_range():
        page.evaluate("from.value = to.value / 2; from.dispatchEvent(new Event('change'))")

    times = {"drawn": round(page.evaluate("performance.now()") / 1000, 3)}
    painted = "new Promise(f => new PerformanceObserver(f).observe({type: 'paint', buffered: true})).then(it => it"
    times["painted"] = round(page.evaluate(painted + ".getEntries().at(-1).startTime)") / 1000, 3)
    choose(page, "view", "allocated")
    allocated = total(page)
    times |= {"range": timed(change_range), "zoom": timed(zoom)}
    assert 0 < total(page) < allocated and page.locator("#breadcrumbs button").count() > 1
    print(json.dumps(times), page.inner_text("#flame-notes"))


def modules(page, *expected):
    """Each of `expected` is a path of boxes from the top, joined by ` > `. The last is an operator in it."""
    choose(page, "view", "allocated")
    whole = total(page)
    page.select_option("[name=split]", "module")
    assert total(page) == whole
    for path in expected:
        *boxes, operator = path.split(" > ")
        for name in boxes:
            page.locator(f'.box[aria-label^="{name} ,"]').first.dispatch_event("click")
        expect(page.locator(f'.box[aria-label*="{operator}"]').first).to_be_attached()
        page.locator("#breadcrumbs button").first.click()


def sections(page, outer, inner):
    """The inner one lies within the outer on the timeline, and is named under the pointer."""
    expect(page.locator("#sections")).to_contain_text(outer)
    assert page.locator("#sections b").count() == 0
    page.locator("#chart").scroll_into_view_if_needed()
    bars = [bar.bounding_box() for bar in page.locator("#chart .section").all()]
    lower = max((bar for bar in bars if bar["y"] > bars[0]["y"]), key=lambda bar: bar["width"])
    assert bars[0]["x"] <= lower["x"] and lower["x"] + lower["width"] <= bars[0]["x"] + bars[0]["width"] + 1
    page.mouse.move(lower["x"] + lower["width"] / 2, lower["y"] + 4)
    expect(page.locator("#readout")).to_contain_text(f"{inner} peaks at")


def embedded(page, line):
    """The report inside a notebook's output can be zoomed."""
    report = page.frame_locator("iframe")
    box(report, line).click()
    expect(report.locator("#breadcrumbs")).to_contain_text("run_cell_magic")


def main(check, file, *arguments):
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser_path, "Chromium is not on PATH: run scripts/setup"
    is_page, complaints = file.endswith(".html"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=QUIET)
        context = browser.new_context(viewport={"width": 1366, "height": 768})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        page = context.new_page()
        page.on("request", lambda it: it.url.startswith(("file:", "data:")) or complaints.append(it.url))
        page.on("console", lambda it: it.type == "error" and complaints.append(it.text))
        page.on("pageerror", lambda it: complaints.append(str(it)))
        page.on("dialog", lambda it: (complaints.append(it.message), it.dismiss()))
        try:
            page.goto(Path(file).resolve().as_uri())
            if is_page and not complaints:
                page.wait_for_selector("body[data-ready]")
            globals()[check](page, *arguments)
        finally:
            assert not complaints, complaints


main(*sys.argv[1:])
