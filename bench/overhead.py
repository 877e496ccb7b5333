"""Measures how much a recording slows a job: one that is attached to, and a short one under `run`."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import MEMATTACH, WORKLOADS, Program, Twins, heaptrack, memattach, memray, processor_seconds, with_error

NAMES = ["training", "training_on_one_core", "arrays", "objects", "malloc_loop", "workers", "threads", "service"]
Peer = Callable[[Program, Path], AbstractContextManager[None]]


@dataclass
class Rounds:
    """Each list has one entry for each round."""

    recorded: list[float] = field(default_factory=list)
    bare: list[float] = field(default_factory=list)
    latency: list[float] = field(default_factory=list)
    bare_latency: list[float] = field(default_factory=list)
    own_time: list[float] = field(default_factory=list)
    samplings: list[Any] = field(default_factory=list)

    def add(self, name: str, options: Namespace, scratch: Path) -> None:
        # New twins each round, so that "before" is one that was never attached to.
        with Twins(name, scratch) as twins:
            before, latency_before = twins.ratio(min(options.window / 2, 8)), twins.latency_ratio()
            with memattach(twins.subject.pid, scratch / "capture", watches=options.watch) as capture:
                began, used = time.perf_counter(), processor_seconds(capture.process.pid)
                during, latency = twins.ratio(options.window), twins.latency_ratio()
                self.own_time.append((processor_seconds(capture.process.pid) - used) / (time.perf_counter() - began))
            after, latency_after = twins.ratio(min(options.window / 2, 8)), twins.latency_ratio()
        self.recorded.append(2 * during / (before + after))
        self.bare.append(after / before)
        if latency and latency_before and latency_after:
            self.latency.append(2 * latency / (latency_before + latency_after))
            self.bare_latency.append(latency_after / latency_before)
        self.samplings.append(capture.summary()["sampling"])


def peer_slowdown(peer: Peer, name: str, window: float, scratch: Path) -> str:
    with Twins(name, scratch) as twins:
        before = twins.ratio(window)
        with peer(twins.subject, scratch):
            return f"{twins.ratio(window) / before:.2f}×"


def attached(options: Namespace, scratch: Path) -> None:
    headings = ["Workload", "memattach", "Bare against bare", "Its processor time", "Median pause", "Longest pause"]
    headings += ["memray", "heaptrack"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for name in options.workloads:
        rounds = Rounds()
        for _ in range(options.rounds):
            rounds.add(name, options, scratch)
        assert min(sampling["samples"] for sampling in rounds.samplings) >= 20, f"a run of {name} hardly sampled"
        median = statistics.median_high(sampling["median_pause_seconds"] for sampling in rounds.samplings)
        longest = max(sampling["longest_pause_seconds"] for sampling in rounds.samplings)
        peers = [
            peer_slowdown(peer, name, 4, scratch) if applies and not options.no_peers else "–"
            for peer, applies in [(memray, name not in ("malloc_loop", "workers")), (heaptrack, name != "workers")]
        ]
        cells = [name, with_error(rounds.recorded), with_error(rounds.bare), f"{statistics.mean(rounds.own_time):.1%}"]
        cells += [f"under {median * 1e6:.0f} µs", f"{longest * 1000:.1f} ms", *peers]
        print("|", " | ".join(cells), "|", flush=True)
        if rounds.latency:
            print(
                f"| its 99th percentile | {with_error(rounds.latency)} | {with_error(rounds.bare_latency)} |",
                flush=True,
            )


def seconds_of(command: Sequence[str | Path]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def launched(options: Namespace, scratch: Path) -> None:
    run: list[str | Path] = [MEMATTACH, "run", "-o", scratch / "capture", "--overwrite"]
    ways: dict[str, list[str | Path]] = {
        "Bare against bare": [sys.executable],
        "memattach": [*run, "--", sys.executable],
        "With `--no-account`": [*run, "--no-account", "--", sys.executable],
    }
    if not options.no_peers:
        ways["memray"] = [sys.executable, "-m", "memray", "run", "--native", "--force", "-o", scratch / "memray.bin"]
        ways["heaptrack"] = ["heaptrack", "--raw", "-o", scratch / "heaptrack", sys.executable]
    jobs: dict[str, list[str | Path]] = {
        "`import torch`": ["-c", "import torch"],
        "pandas": [WORKLOADS / "short_job.py"],
    }
    print("| Job | Alone |", " | ".join(ways), "|\n" + "|---" * (len(ways) + 2) + "|")
    for name, job in jobs.items():
        seconds_of([sys.executable, *job])
        alone: list[float] = []
        ratios: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(options.rounds):
            alone.append(seconds_of([sys.executable, *job]))
            for way, command in ways.items():
                ratios[way].append(seconds_of([*command, *job]) / alone[-1])
        print(
            f"| {name} | {statistics.median(alone):.2f} s |",
            " | ".join(map(with_error, ratios.values())),
            "|",
            flush=True,
        )


PARTS = {"overhead": attached, "run": launched}
