"""Every box of a flame graph is named in whole."""

from reading import choose, resize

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
        words: shape ? [] : [...box.querySelectorAll("wbr")].map(joint => {
            range.selectNode(joint.previousSibling);
            return new Set([...range.getClientRects()].filter(it => it.width > 4).map(it => it.top)).size;
        }),
        label: box.getAttribute("aria-label"),
    };
})"""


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
            # A box of a twentieth is keyed only for a word that is too long for it, at 8 px a letter.
            longest = max(map(len, keys[one["text"]].split())) if is_key and one["label"] else 0
            has_room = right - left >= max(0.0501 * width, 8 * longest + 8)
            assert one["text"] and not (is_key and has_room), f"not named: {one}"
            assert right - left >= 0.249 * width or max(one["words"], default=0) <= 1, f"a word is broken: {one}"
            assert not is_key or len({piece[1] for piece in one["pieces"]}) == 1, f"a number is broken: {one}"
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
        resize(page, width)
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
