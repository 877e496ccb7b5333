"""The timeline, the flame graph and the lines."""

import json
import re

from labels import assert_page_labels
from playwright.sync_api import expect
from reading import box, choose, drag, size_in, total, unfold_all


def controls(page):
    """On the stored recording of training.py."""
    line = "21"  # The one that keeps a graph.
    assert f"training.py:{line}" in page.inner_text("h1")
    card = page.locator(".finding").first
    expect(card.locator("pre").first).to_contain_text("# keeps the graph")
    assert "rising from" in card.locator(".plot").get_attribute("aria-label")
    card.get_by_text("More evidence").click()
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
    page.select_option("[name=split]", "thread")
    assert re.match(r"thread \d+", page.inner_text(".box >> nth=1"))

    page.click("#lines summary")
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


def spike(page, function, where, size):
    """A spike at this share of the time is drawn at full height, and a range around it finds its maker."""
    band = page.locator("#chart .band").first.bounding_box()
    ticks = page.locator("#chart .tick")
    zero, step = (page.locator("#chart .grid").nth(index).bounding_box()["y"] for index in (0, 1))
    assert (zero - band["y"]) / (zero - step) * size_in(ticks.nth(1).text_content()) > float(size)
    choose(page, "view", "peak")
    drag(page, float(where) - 0.1, float(where) + 0.1)
    assert box(page, function).bounding_box()["width"] > 0.5 * page.locator("#boxes").bounding_box()["width"]
    choose(page, "view", "live")
    assert page.locator(".box", has_text=function).count() == 0


def text_stays_text(page, text):
    page.fill("[name=search]", text)
    box(page, text).click()
    unfold_all(page)
    for part in ("#panel", "#breadcrumbs", "#lines", "#verdict", "#holder-rows"):
        expect(page.locator(part)).to_contain_text(text)
    page.locator("[data-name=types] a", has_text=text).click()
    expect(page.locator("#holders-filter")).to_contain_text(f"The holders of {text} have")
    page.locator("#holder-rows button").first.click()
    expect(page.locator("#holder-rows")).to_contain_text(text)
    assert page.locator("img").count() == 0
    assert_page_labels(page)


def empty(page, reason):
    assert reason in page.inner_text("#empty") and not page.is_visible("#lines")
    assert page.is_checked("[value=holders]") and page.is_disabled("[value=live]")


def speed(page):
    """Prints the seconds until the next frame is painted, and judges only that the page answers."""

    def timed(action):
        frame = "await new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
        script = f"const began = performance.now(); {action}; {frame}; return performance.now() - began"
        return round(page.evaluate(f"async () => {{ {script} }}") / 1000, 3)

    times = {"drawn": round(page.evaluate("performance.now()") / 1000, 3)}
    painted = "new Promise(f => new PerformanceObserver(f).observe({type: 'paint', buffered: true})).then(it => it"
    times["painted"] = round(page.evaluate(painted + ".getEntries().at(-1).startTime)") / 1000, 3)
    clicks = {
        "holder": "#holder-rows [aria-expanded=false]",
        "sort": "[data-order=count]",
        "holders view": "[value=holders]",
        "allocated view": "[value=allocated]",
        "every frame": "[name=every]",
        "fold again": "[name=every]",
        "lines": "#lines summary",
        "zoom": ".box.labelled:nth-child(n + 9)",
    }
    for name, selector in clicks.items():
        times[name] = timed(f"document.querySelector('{selector}')?.click()")
    allocated = total(page)
    times["range"] = timed("from.value = to.value / 2; from.dispatchEvent(new Event('change'))")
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


def typed_range(page):
    """On a recording in which nothing was allocated between 3 s and 4 s."""
    for field, value in (("#from", "1"), ("#to", "2"), ("#from", "3"), ("#to", "4")):
        page.fill(field, value)
        page.keyboard.press("Tab")
    assert [page.input_value("#from"), page.input_value("#to")] == ["3", "4"]
    choose(page, "view", "allocated")
    assert "No allocation was sampled between 3 s and 4 s." in page.inner_text("#flame-notes")
    choose(page, "view", "holders")
    assert "range of time does not apply" in page.inner_text("#flame-notes")


def folded_frames(page):
    """On the stored recording of training.py."""
    page.fill("[name=search]", "_call_impl")
    assert size_in(page.inner_text("#flame-title mark")) > 0.8 * total(page)
    assert "Every frame" in page.inner_text("#flame-title mark")
    page.check("[name=every]")
    assert "Every frame" not in page.inner_text("#flame-title mark") and page.locator(".box.found").count() > 0


def round_axes(page):
    unfold_all(page)
    ticks = page.eval_on_selector_all("svg .tick", "all => all.map(it => it.textContent)")
    digits = [re.sub(r"\D", "", tick).strip("0") for tick in ticks]
    assert len(ticks) > 10 and all(len(own) <= 2 or own.endswith("5") for own in digits), ticks
    outside = """all => all.filter(it => {
        const [own, frame] = [it, it.ownerSVGElement].map(node => node.getBoundingClientRect());
        return own.left < frame.left - 1 || own.right > frame.right + 1 || own.top < frame.top - 2;
    }).map(it => it.outerHTML.slice(0, 99))"""
    assert page.eval_on_selector_all(".plot > *", outside) == []


def own_files_first(page, name):
    page.click("#lines summary")
    expect(page.locator("#line-rows .file").first).to_contain_text(name)
    assert page.locator("#line-rows .file").count() > 1


def phases(page):
    page.locator("#chart").scroll_into_view_if_needed()
    widest = max((bar.bounding_box() for bar in page.locator("#chart .phase").all()), key=lambda bar: bar["width"])
    page.mouse.move(widest["x"] + widest["width"] / 2, widest["y"] + 4)
    expect(page.locator("#readout")).to_contain_text(re.compile("(forward|backward) peaks at"))
