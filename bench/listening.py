"""Measures `watch --listen` under scrapes and idle or slow connections, beside a twin that nobody asks."""

from __future__ import annotations

import argparse
import contextlib
import socket
import statistics
import sys
import threading
import time
import urllib.request
from pathlib import Path

from harness import ROOT, Capture, Program, memattach, private_bytes, processor_seconds

MIB = 1 << 20
CONNECTIONS = 100
PATHS = ("/metrics", "/debug/pprof/heap")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(capture: Capture, path: str) -> bytes:
    with OPENER.open(f"http://127.0.0.1:{capture.port}{path}", timeout=10) as answer:
        return bytes(answer.read())


def metric(text: bytes, name: str) -> float:
    return next(float(line.split()[1]) for line in text.decode().splitlines() if line.startswith(f"{name} "))


class SlowClient:
    """By its number it says nothing, sends a header that never ends, or reads its answer byte by byte."""

    def __init__(self, port: int, number: int) -> None:
        self.port, self.kind = port, number % 3
        self.connect()

    def connect(self) -> None:
        self.socket = socket.create_connection(("127.0.0.1", self.port))
        request = [b"", b"GET /metrics HTTP/1.1\r\nSlow: ", b"GET /debug/pprof/heap HTTP/1.1\r\nHost: a\r\n\r\n"]
        self.socket.sendall(request[self.kind])
        self.socket.setblocking(False)

    def step(self) -> None:
        """It comes back as soon as it finds that it was dropped."""
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                if self.kind == 1:
                    self.socket.send(b"x")
                if self.socket.recv(1):
                    return
            self.socket.close()
            self.connect()


def be_slow(port: int, is_over: threading.Event) -> None:
    clients = [SlowClient(port, number) for number in range(CONNECTIONS)]
    while not is_over.wait(0.25):
        for client in clients:
            client.step()
    for client in clients:
        client.socket.close()


def listening(options: argparse.Namespace, scratch: Path) -> None:
    seconds, is_over = options.listening_seconds, threading.Event()
    job: list[str | Path] = [sys.executable, ROOT / "fixtures/programs/late_leak.py", str(seconds + 60), "0"]
    with contextlib.ExitStack() as stack:
        captures = []
        for name in ("asked", "quiet"):
            pid = stack.enter_context(Program(job)).pid
            captures.append(stack.enter_context(memattach(pid, scratch / name, "--listen", "0", watches=True)))
        asked = captures[0]
        while not metric(get(asked, "/metrics"), "memattach_processes"):
            time.sleep(0.1)
        slow = threading.Thread(target=be_slow, args=(asked.port, is_over))
        slow.start()
        stack.callback(is_over.set)
        began, sizes, waits, ages = time.monotonic(), [], [], []
        for second in range(seconds):
            time.sleep(max(0, began + second - time.monotonic()))
            for path in PATHS:
                sent = time.monotonic()
                answer = get(asked, path)
                waits.append(time.monotonic() - sent)
                if path == "/metrics":
                    ages.append(time.time() - metric(answer, "memattach_recording_timestamp_seconds"))
            sizes.append([private_bytes(capture.process.pid) / MIB for capture in captures])
        assert slow.is_alive(), "the slow clients have failed"
        shares = [processor_seconds(capture.process.pid) / seconds for capture in captures]
        last = [get(capture, "/metrics") for capture in captures]

    def memory(fifth: int) -> list[str]:
        stretch = sizes[fifth * seconds // 5 : (fifth + 1) * seconds // 5]
        return [f"{statistics.median(column):.1f} MiB" for column in zip(*stretch, strict=True)]

    rows = {
        "Time in gaps": [f"{metric(text, 'memattach_gap_seconds_total'):.1f} s" for text in last],
        "Samples, and lost ones": ["{samples}, {lost}".format(**it.summary()["sampling"]) for it in captures],
        "The job's waits": [f"{it.summary()['sampling']['overhead']:.2%}" for it in captures],
        **{f"memattach's median memory, fifth {fifth + 1}": memory(fifth) for fifth in range(5)},
        "Its processor time": [f"{share:.1%}" for share in shares],
        "Answers, and their median and longest wait": [
            f"{len(waits)}, {statistics.median(waits) * 1000:.0f} ms, {max(waits) * 1000:.0f} ms",
            "",
        ],
        "Median and greatest age of the metrics": [f"{statistics.median(ages):.1f} s, {max(ages):.1f} s", ""],
    }
    print(f"| {seconds} s of `watch --listen` | Scraped, with {CONNECTIONS} slow clients | Left alone |\n|---|---|---|")
    print(*(f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items()), sep="\n", flush=True)


PARTS = {"listening": listening}
