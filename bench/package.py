"""Measures the Python package: what a section costs, and a real suite with the plug-in beside pytest-memray."""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from harness import MEMATTACH, with_error

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["networkx==3.7", "numpy==2.4.6", "pytest==9.2.0", "pytest-memray==1.11.0"]
SUITE = ["--pyargs", "networkx.algorithms.tests", "networkx.classes"]
TIMING = """
import memattach, sys, timeit
def once():
    with memattach.section("step"):
        pass
def microseconds(count):
    return 1e6 * sorted(timeit.repeat(once, number=count, repeat=9))[4] / count
alone = microseconds(100_000)
with memattach.record(sys.argv[1], overwrite=True) as recording:
    recorded = microseconds(1000)
assert len(recording.summary["processes"][0]["sections"]) == 9000
print(f"| `section()` with nobody recording, and recorded | {alone:.2f} µs and {recorded:.0f} µs |")
"""


def sections(_: Namespace, scratch: Path) -> None:
    environment = {"PYTHONPATH": str(ROOT / "python"), "PATH": str(Path(MEMATTACH).parent)}
    subprocess.run([sys.executable, "-B", "-c", TIMING, scratch / "capture"], env=environment, check=True)


def suite(options: Namespace, scratch: Path) -> None:
    python, uv = scratch / "suite/bin/python", Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, scratch / "suite"], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *PACKAGES], check=True)
    environment = {"PYTHONPATH": str(ROOT / "python"), "PATH": f"{Path(MEMATTACH).parent}:/usr/bin"}
    results = set()

    def seconds_with(*flags: str) -> float:
        began = time.perf_counter()
        command: list[str | Path] = [python, "-m", "pytest", "-q", *flags, *SUITE]
        output = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True).stdout
        results.add(", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)", output.splitlines()[-1])))
        assert "--memattach" not in flags or "Highest peak" in output, output
        return time.perf_counter() - began

    ways = {
        "Bare against bare": [],
        "`--memattach`": ["-p", "memattach._pytest", "--memattach"],
        "`--memray`": ["--memray"],
    }
    ratios: dict[str, list[float]] = {way: [] for way in ways}
    seconds_with()
    alone = []
    for _round in range(options.rounds):
        alone.append(seconds_with())
        for way, flags in ways.items():
            ratios[way].append(seconds_with(*flags) / alone[-1])
    print("| Results | Alone |", " | ".join(ways), "|\n" + "|---" * (len(ways) + 2) + "|")
    cells = [" or ".join(results), f"{statistics.median(alone):.1f} s", *map(with_error, ratios.values())]
    print("|", " | ".join(cells), "|", flush=True)


PARTS = {"sections": sections, "suite": suite}
