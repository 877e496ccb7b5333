"""Tells a recorder where sections begin and end.

A mark is a call of the C library's `a64l`, which returns 0 at once for such a text. A recorder has a probe there, and
answers in its place. `src/capture/sample/marks.rs` describes the texts.
"""

from __future__ import annotations

from typing import Callable

mark: Callable[[bytes], int]
try:
    import ctypes

    # Unlike CDLL, this keeps the GIL, whose release could cost a busy program milliseconds.
    mark = ctypes.PyDLL(None).a64l
except (ImportError, OSError, AttributeError):

    def mark(text: bytes) -> int:
        return 0


class section:
    """Names the stretch of a `with` block, which gets its own peak and growth in any recording of this process.

    Sections nest. One counts what all threads allocate meanwhile. With nobody recording, it does nothing.
    """

    __slots__ = ("_text", "_numbers")

    def __init__(self, name: str) -> None:
        self._text = f"[memattach]+0 {name}".encode("utf-8", "replace")
        self._numbers: list[int] = []

    def __enter__(self) -> None:
        self._numbers.append(mark(self._text))

    def __exit__(self, *_: object) -> None:
        number = self._numbers.pop()
        if number:
            end(number)


def begin(name: str, limit: int) -> int:
    """With a limit above 0, it is sampled densely enough to tell that. Returns its number, or 0 if nobody records."""
    return mark(f"[memattach]+{limit} {name}".encode("utf-8", "replace"))


def end(number: int) -> None:
    mark(b"[memattach]-%d" % number)


def is_recorded() -> bool:
    return mark(b"[memattach]?") != 0
