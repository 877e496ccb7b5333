"""Measures memattach beside memray and heaptrack. `docs/benchmarks.md` has the method."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import listening
import looks
import overhead
import package
import scaling
from harness import (
    WORKLOADS,
    Program,
    describe_machine,
    memattach,
    private_bytes,
    workload_command,
)

MIB = 1 << 20


def main_job(options: argparse.Namespace, scratch: Path) -> None:
    for duration in options.durations:
        folder, most_memory = scratch / "capture", 0
        with Program(workload_command("training", scratch)) as program:
            with memattach(program.pid, folder, "--duration", str(duration)) as capture:
                began = time.time()
                while capture.process.poll() is None:
                    most_memory = max(most_memory, private_bytes(capture.process.pid))
                    program.ask()
            written = max(path.stat().st_mtime for path in folder.iterdir())
        sampling = capture.summary()["sampling"]
        figures = {
            "From the command to `Recording`": f"{capture.seconds_to_recording:.2f} s",
            "From the end to all reports written": f"{written - began - duration:.2f} s",
            "Recording file": f"{(folder / 'recording.memattach').stat().st_size / 1e6:.2f} MB",
            "report.html": f"{(folder / 'report.html').stat().st_size / 1e6:.2f} MB",
            "memattach's peak RSS, mapped files aside": f"{most_memory / MIB:.0f} MiB",
            "Sampled bytes unwound to their thread's start": f"{sampling['whole_stacks']:.2%}",
            "Samples, and lost ones": f"{sampling['samples']}, {sampling['lost']}",
            "99.9% of pauses are under": f"{sampling['p999_pause_seconds'] * 1000:.1f} ms",
            "Longest pause": f"{sampling['longest_pause_seconds'] * 1000:.1f} ms",
        }
        print(f"| {duration} s of `training` | |\n|---|---|")
        print(*(f"| {name} | {value} |" for name, value in figures.items()), "", sep="\n", flush=True)


def accuracy(options: argparse.Namespace, scratch: Path) -> None:
    script, truth = WORKLOADS / "holder.py", 200 * MIB
    line = next(number for number, text in enumerate(script.read_text().splitlines(), 1) if "# HOLDS" in text)
    print("| Block size | Largest miss | Widest printed range | Range covers the truth |\n|---|---|---|---|")
    for block in (64, 4096, 8 * MIB):
        found = []
        with Program([sys.executable, script, str(block)]) as program:
            for _ in range(options.runs):
                with memattach(program.pid, scratch / "capture") as capture:
                    time.sleep(1)  # The churn comes first, and uses up the sampling budget.
                    program.ask()
                sites = capture.summary()["processes"][0]["live"]["sites"]
                found += [site for site in sites if site["site"].get("line") == line]
        assert len(found) == options.runs, "the holding line was not reported"
        miss = max(abs(site["bytes"] - truth) for site in found) / truth
        widest = max(site["error"] / site["bytes"] for site in found)
        covered = sum(abs(site["bytes"] - truth) <= site["error"] for site in found)
        print(f"| {block} B | {miss:.1%} | ±{widest:.1%} | {covered} of {options.runs} |", flush=True)


def needle(options: argparse.Namespace, scratch: Path) -> None:
    truth = 10 * MIB
    print("| Churn on the line | Median printed range | Range covers the truth | Time in samples |\n|---|---|---|---|")
    for churn in options.churn:
        sites, waits = [], []
        for _ in range(options.runs):
            with Program([sys.executable, WORKLOADS / "needle.py", str(churn)]) as program:
                with memattach(program.pid, scratch / "capture") as capture:
                    program.ask()
            sites.append(capture.summary()["processes"][0]["live"]["sites"][0])
            waits.append(capture.summary()["sampling"]["overhead"])
        covered = sum(abs(site["bytes"] - truth) <= site["error"] for site in sites)
        cells = [f"{churn} MiB/s", f"±{statistics.median(site['error'] for site in sites) / truth:.0%}"]
        cells += [f"{covered} of {options.runs}", f"{statistics.mean(waits):.1%}"]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    own = {"main-job": main_job, "accuracy": accuracy, "needle": needle}
    parts = {**overhead.PARTS, **own, **looks.PARTS, **scaling.PARTS, **package.PARTS, **listening.PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--workloads", nargs="+", choices=overhead.NAMES, default=overhead.NAMES)
    parser.add_argument("--rounds", type=int, default=4, help="of each workload")
    parser.add_argument("--window", type=float, default=8, help="seconds of recording in each round")
    parser.add_argument("--watch", action="store_true", help="measure the overhead of `memattach watch`")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--durations", nargs="+", type=int, default=[60], help="of the main job, in seconds")
    parser.add_argument("--runs", type=int, default=20, help="of each accuracy case")
    parser.add_argument("--churn", nargs="+", type=int, default=[100, 400], help="beside the needle, in MiB a second")
    parser.add_argument("--listening-seconds", type=int, default=600, help="of scrapes and slow connections")
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            parts[part](options, Path(scratch))
            print()


main()
