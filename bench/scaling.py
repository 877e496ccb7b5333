"""Measures what ten times the threads, processes or stacks cost memattach itself."""

from __future__ import annotations

import resource
import signal
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from harness import MEMATTACH, WORKLOADS, Program, memattach, private_bytes

MIB = 1 << 20
# For stacks, these are seconds of allocating by ever new routes.
SIZES = {"threads": (50, 500), "processes": (5, 50), "stacks": (16, 400)}


def time_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def await_probes_in_children(pid: str) -> None:
    """memattach leaves a child alone until it has lived for a moment."""
    children = subprocess.run(["pgrep", "--parent", pid], capture_output=True, text=True).stdout.split()
    while not all("memfd:memattach" in Path(f"/proc/{child}/maps").read_text() for child in children):
        time.sleep(0.05)


def scaling(_: Namespace, scratch: Path) -> None:
    print("| Of | Recorded | Its processor time | From the end to the reports | Its memory |\n" + "|---" * 5 + "|")
    for kind, sizes in SIZES.items():
        for size in sizes:
            with Program([sys.executable, WORKLOADS / "many.py", kind, str(size)]) as program:
                before = time_of_children()
                with memattach(program.pid, scratch / "capture") as capture:
                    await_probes_in_children(program.pid)
                    program.ask()
                    ended, most = time.perf_counter(), 0
                    capture.process.send_signal(signal.SIGINT)
                    while capture.process.poll() is None:
                        most = max(most, private_bytes(capture.process.pid))
                        time.sleep(0.005)
                closing, used = time.perf_counter() - ended, time_of_children() - before
                program.end()
            count = size if kind == "threads" else len(capture.summary()["processes"]) - 1
            if kind == "stacks":
                report: list[str | Path] = [MEMATTACH, "report", capture.folder, "-f", "folded", "--view", "allocated"]
                count = subprocess.check_output(report).count(b"\n")
            print(f"| {kind} | {count:,} | {used:.2f} s | {closing:.2f} s | {most / MIB:.0f} MiB |", flush=True)


PARTS = {"scaling": scaling}
