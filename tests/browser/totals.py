"""The figures of each subject against those in the JSON."""

import json
import re
from pathlib import Path

from reading import choose, in_words, rows_of, size_in, subjects, switch_to


def summaries(page, *files):
    """`files` are the summary of the host's memory, and if there is a GPU, that of `--memory cuda`."""
    host, *gpus = (json.loads(Path(file).read_text()) for file in files)
    processes = host["processes"]
    names = subjects(page)
    expected = {f"process{number}" for number in range(len(processes))} | ({"job"} if processes[1:] else set())
    expected |= {f"process{n}-cuda{it['device']}" for n, own in enumerate(processes) for it in own.get("cuda", [])}
    assert set(names) == expected, names
    assert page.inner_text("h1") == host["verdict"]
    cards = page.eval_on_selector_all(".finding .size", "all => all.map(it => it.textContent.match(/.*?B/)[0])")
    assert cards == [in_words(finding["bytes"]) for finding in host["findings"]], cards
    titles = set()
    for key in names:
        switch_to(page, key)
        titles.add(page.title())
        if key == "job":
            check_job(page, host)
            continue
        number, _, device = key.removeprefix("process").partition("-cuda")
        process = processes[int(number)]
        if device:
            tensors = [it for it in process["tensor_totals"] if it["device"] == f"cuda:{device}"]
            process = {(it["pid"], it["device"]): it for it in gpus[0]["processes"]}[process["pid"], int(device)]
            process["tensor_totals"] = tensors
            assert not re.search(r"resident|RSS|own pages", page.inner_text("main"), re.IGNORECASE)
        check_memory(page, process, bool(device))
    assert len(titles) == len(names)


def assert_flame_total(page, view, size):
    choose(page, "view", view)
    shown = page.inner_text("#flame-title").split("): ")[1].split(" ±")[0]
    assert shown == in_words(size), (view, shown, size)


def check_views(page, processes):
    for view in ("live", "peak", "allocated"):
        size = sum(process[view]["bytes"] for process in processes if view in process)
        if size:
            assert_flame_total(page, view, size)


def check_job(page, summary):
    total, processes = summary["total"], summary["processes"]
    assert in_words(total) in page.inner_text(".overview") and in_words(total) in page.inner_text("#account .total")
    rows = rows_of(page, "processes")
    assert abs(sum(float(share.rstrip("%")) for _, share, *_ in rows) - 100) <= 0.05 * len(rows)
    assert len(rows) + len(rows_of(page, "ended")) == len(processes)
    for size, _, name, end, peak in rows:
        own = next(process for process in reversed(processes) if f"pid {process['pid']})" in name)
        figures = own.get("pss", own["rss"]["end"]), own["rss"]["end"], own["rss"]["peak"]
        assert [size, end, peak] == [in_words(figure) for figure in figures], name
    check_views(page, processes)


def check_memory(page, process, is_gpu):
    overview, sizes = page.inner_text(".overview"), process["rss"]
    if process["ended"] != "core":
        assert all(in_words(size) in overview for size in sizes.values()), (overview, sizes)
    check_views(page, [process])
    if "account" not in process:
        return
    parts = sorted(filter(None, process["account"].values()), reverse=True)
    shown = rows_of(page, "parts")
    if shown[-1][2] == "smaller parts":
        parts[len(shown) - 1 :] = [sum(parts[len(shown) - 1 :])]
    assert [row[0] for row in shown] == [in_words(size) for size in parts], shown
    assert is_gpu or in_words(sum(parts)) in page.inner_text("#account .total")
    widths = "all => [...all.at(-1).children].map(it => parseFloat(it.style.width))"
    drawn = page.eval_on_selector_all("#account .stacked", widths)
    assert abs(drawn[0] / sum(drawn) - parts[0] / sum(parts)) < 0.001

    types = [[in_words(it["bytes"]), f"{it['count']:,}", it["type"]] for it in process.get("objects", [])[:200]]
    assert [[size, count, name] for size, _, count, name in rows_of(page, "types")] == types
    totals = [it["bytes"] for it in process.get("tensor_totals", []) if it["device"].startswith("cuda") == is_gpu]
    assert sorted(row[0] for row in rows_of(page, "purposes")) == sorted(map(in_words, totals)), totals
    check_holders(page, process.get("holders", []))


def check_holders(page, holders):
    cells = "all => all.map(row => [row.dataset.path, row.cells[3].textContent, row.cells[4].textContent])"
    shown = page.eval_on_selector_all("#holders:not([hidden]) [data-path]", cells)
    known = [[it["path"], in_words(it["bytes"]), in_words(it["exclusive"])] for it in holders]
    listed = [row for row in shown if row[0] in {it["path"] for it in holders}]
    assert all(row in known for row in listed) and (not holders or known[0] in listed), (shown, known[:9])
    if holders:
        choose(page, "view", "holders")
        held = size_in(page.inner_text("#holders-remark").split(" ke")[1])
        assert in_words(held) == page.inner_text("#flame-title").split("): ")[1]
