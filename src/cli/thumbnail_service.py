"""The program that `memattach demo` records. One line of it leaks."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time

MOST_REQUESTS = 8000  # About a gigabyte.


class ThumbnailService:
    def __init__(self) -> None:
        self.sent: dict[int, bytes] = {}

    def load_photo(self, number: int) -> bytes:
        return number.to_bytes(4, "little") * 250_000

    def handle(self, request: int) -> None:
        photo = self.load_photo(request)
        self.sent[request] = photo[::8]  # Kept in case of a retry, and never removed.


def serve() -> None:
    service = ThumbnailService()
    for request in itertools.count():
        service.handle(request % MOST_REQUESTS)
        time.sleep(0.005)


threading.Thread(target=serve, daemon=True).start()
print("READY", os.getpid(), flush=True)
sys.stdin.read()
