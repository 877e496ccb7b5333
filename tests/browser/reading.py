"""Reads figures off the page, and works its controls."""

import re

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def size_in(text):
    number, unit = re.search(r"([\d.]+) ([KMGT]?i?B)\b", text).groups()
    return float(number) * UNITS[unit]


def total(page):
    return size_in(page.inner_text("#flame-title").split("): ")[1])


def box(page, text):
    return page.locator(".box.labelled", has_text=text).first


def resize(page, width):
    """Returns once the page has been drawn anew, which replaces its boxes. That happens at the start of a frame."""
    page.set_viewport_size({"width": width, "height": 768})
    page.wait_for_function(f"innerWidth === {width}")
    page.evaluate("new Promise(requestAnimationFrame)")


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


def in_words(size):
    """A size as the page must print it: three digits, in binary units."""
    unit, factor = next((pair for pair in UNITS.items() if size < 999.5 * pair[1]), ("TiB", 2**40))
    value = size / factor
    return f"{value:.{0 if unit == 'B' or value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def subjects(page):
    """Their names by their keys."""
    return dict(page.eval_on_selector_all("#subject option", "all => all.map(it => [it.value, it.textContent])"))


def switch_to(page, key):
    if page.input_value("#subject") != key:
        page.select_option("#subject", key)


def rows_of(page, table):
    """The text of each cell, whether the table is folded away or not."""
    cells = "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f'[data-name="{table}"] tbody tr', cells)


def unfold_all(page):
    page.evaluate("for (const part of document.querySelectorAll('details')) part.open = true")
