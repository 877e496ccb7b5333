"""Going from one subject to another, and from a total to the reference that matters."""

import re

from playwright.sync_api import expect
from reading import box, choose, rows_of, size_in, subjects, total, unfold_all

MIB = 2**20


def holder_row(page, path):
    return page.locator(f'#holder-rows [data-path="{path}"]')


def level_at(page, share):
    """What the timeline's first lane reads at this share of the time."""
    page.locator("#chart").scroll_into_view_if_needed()
    area = page.locator("#chart .grid").first.bounding_box()
    page.mouse.move(area["x"] + share * area["width"], area["y"] - 10)
    return size_in(page.inner_text("#readout"))


def forks(page):
    """A parent of 98 MiB with a list of 87.6 MiB, two forks with 100 MiB more each, and one that ends early."""
    job = size_in(page.inner_text("#account .total"))
    assert 290 * MIB < job < 305 * MIB and len(rows_of(page, "ended")) == 1
    levels = [level_at(page, share) for share in (0.002, 0.2, 0.7, 0.99)]
    assert all(0.9 * job < level < 1.1 * job for level in levels), (levels, job)
    assert holder_row(page, "fork.<locals>.own").locator("td").all_inner_texts()[2:4] == ["2", "200 MiB"]
    holder_row(page, "__main__").locator("button").click()
    assert holder_row(page, "__main__.captions").locator("td").all_inner_texts()[2:4] == ["500,001", "87.6 MiB"]
    choose(page, "view", "holders")
    assert 287 * MIB < total(page) < job
    assert box(page, "str").get_attribute("aria-label") == "str × 500,000, 83.8 MiB"


def worker_by_its_box(page):
    """On the stored recording of a parent and two workers, of which the largest has 34 MiB."""
    whole, title = total(page), page.title()
    page.select_option("[name=split]", "process")
    name = page.inner_text(".box >> nth=1")
    page.click(".box >> nth=1")
    assert subjects(page)[page.input_value("#subject")] == f"Process: {name}" and name in page.title() != title
    page.fill("[name=search]", "job.py:5")
    page.click("#lines summary")
    expect(page.locator("#line-rows .bytes", has_text="34.0 MiB").first).to_be_visible()
    assert 34 * MIB <= size_in(page.inner_text("#flame-title mark")) <= total(page) < 35 * MIB < whole
    assert 45 * MIB < max(level_at(page, step / 50) for step in range(1, 50)) < 51 * MIB
    page.check("[name=inverted]")
    assert total(page) < 35 * MIB


def failed_on_second_gpu(page):
    """cuda:0 has a leak, and a request fails on cuda:1."""
    start = page.input_value("#subject")
    page.get_by_text("Show the failed call in the flame graph").first.click()
    assert page.input_value("#subject") == "process0-cuda1" and "cuda:1" in page.title()
    assert page.inner_text("#flame-title").endswith("3.91 GiB")
    boxes = " ".join(page.locator(".box").all_inner_texts())
    assert "fail " in boxes and "leak" not in boxes
    page.go_back()
    expect(page.locator("#subject")).to_have_value(start)
    expect(page.locator(":focus")).to_have_text("Show the failed call in the flame graph")
    page.select_option("#subject", "process0")
    page.locator("#gpu a", has_text="cuda:0").click()
    assert holder_row(page, "__main__.kept").locator("td").all_inner_texts()[2:4] == ["150", "300 MiB"]
    assert "cuda:0" in page.inner_text("h1") and "cuda:1" not in page.inner_text("main")


def opens_on(page, subject):
    assert page.input_value("#subject") == subject and len(subjects(page)) == 3


def holders(page, line):
    """`__main__.shop.orders` keeps growing by objects of `Order` that this line makes, 30 MiB in all."""
    chain = page.locator(".finding").first.locator(".chain li")
    assert [text.split()[0] for text in chain.all_inner_texts()[:3]] == ["__main__", ".shop", ".orders"]
    expect(page.locator(".guilty").first).to_contain_text(".orders list this link keeps it")
    assert page.locator(".finding .curve").first.bounding_box()["height"] > 60

    page.get_by_text("Explore its holder").first.click()
    row = holder_row(page, "__main__.shop.orders")
    expect(row.locator("button")).to_be_focused()
    _, kind, count, size, frees, change = row.locator("td").all_inner_texts()
    assert kind == "list" and change.startswith("+") and int(count.replace(",", "")) >= 600
    assert size == frees and abs(size_in(change) - 30 * MIB) < 2 * MIB < size_in(size) - size_in(change)
    assert holder_row(page, "__main__.shared").locator("td").all_inner_texts()[3:5] == ["5.00 MiB", "0 B"]

    page.locator("#holder-rows .remark button", has_text=f":{line}").first.click()
    marked = page.locator("#line-rows .marked")
    expect(marked).to_be_in_viewport()
    assert marked.locator(".line").inner_text() == line
    page.keyboard.press("Enter")
    expect(page.locator("#holders-filter")).to_contain_text(f":{line} allocated")
    assert page.inner_text("#holder-rows button >> nth=0") == "__main__.shop.orders"

    page.get_by_text("Python objects by type").click()
    page.locator("[data-name=types] a", has_text=re.compile("^bytes$")).click()
    assert page.locator("#holder-rows button").all_inner_texts()[:2] == ["__main__.shop.orders", "__main__.shared"]
    page.click("#holder-rows button >> nth=0")
    expect(row.locator("button")).to_be_focused()
    page.keyboard.press("Enter")
    expect(row.locator("button")).to_have_attribute("aria-expanded", "false")
    assert page.locator("#account .stacked").count() >= 2

    choose(page, "view", "holders")
    box(page, ".orders").hover()
    expect(page.locator("#panel")).to_contain_text("__main__.shop.orders")
    page.click("#copy-frame")
    expect(page.locator("#copy-frame")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith(f"__main__.shop.orders\n{size}")


def small_holders(page):
    """On an inspection of PyTorch, in which hundreds of modules are each too narrow for a box."""
    assert re.search(r"keep .* of the .* The rest is mostly .* code of libraries", page.inner_text("#flame-notes"))
    drawn = """() => {
        const [top, ...others] = [...document.querySelectorAll(".box")].map(it => it.getBoundingClientRect());
        const below = others.filter(it => Math.abs(it.top - top.bottom) < 1);
        return below.reduce((sum, it) => sum + it.width, 0) / top.width;
    }"""
    for _ in range(2):
        assert page.evaluate(drawn) > 0.99
        page.locator('.box[aria-label*=" smaller]"]').last.dispatch_event("click")
    page.reload()
    expect(page.locator(".box").first).to_contain_text(" smaller]")
    assert page.locator(".box").count() > 1


def sorting(page, *tables):
    unfold_all(page)
    for table in tables:
        first = rows_of(page, table)
        headings = page.locator(f'[data-name="{table}"] th button')
        for descends in (True, False):
            headings.first.click()
            sizes = [size_in(row[0]) for row in rows_of(page, table)]
            assert len(set(sizes)) > 1 and sizes == sorted(sizes, reverse=descends), table
        headings.first.click()
        assert rows_of(page, table) == first
        headings.last.click()
        assert rows_of(page, table) != first and sorted(rows_of(page, table)) == sorted(first)
