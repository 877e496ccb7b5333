"""Measures the commands that only read: inspect, core and report."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from harness import MEMATTACH, ROOT, WORKLOADS, Program, memattach, private_bytes, workload_command

MIB = 1 << 20


def measure(command: Sequence[str | Path], rounds: int = 3, new_file: Path | None = None) -> str:
    """The median time, and the most private memory. `new_file` is one that the command would not overwrite."""
    times, most = [], 0
    for _ in range(rounds):
        if new_file:
            new_file.unlink(missing_ok=True)
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            most = max(most, private_bytes(process.pid))
            time.sleep(0.005)
        assert process.returncode == 0, command
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s | {most / MIB:.0f} MiB"


def objects(count: int, gibibytes: int = 0) -> list[str | Path]:
    return [sys.executable, WORKLOADS / "objects.py", str(count), str(gibibytes)]


def inspection(_: Namespace, scratch: Path) -> None:
    print("| `inspect` of | Its RSS | Time | memattach's memory | Unexplained | With a named holder |")
    print("|---|---|---|---|---|---|")
    jobs = {"`training`, idle": workload_command("training", scratch)}
    for name, command in (jobs | {f"{count:,} objects": objects(count) for count in (10**6, 10**7)}).items():
        with Program(command) as program:
            cost = measure([MEMATTACH, "inspect", program.pid, "-o", scratch / "look", "--overwrite"])
        process = json.loads((scratch / "look/summary.json").read_text())["processes"][0]
        rss, totals = process["rss"]["end"], process["object_totals"]
        shares = process["account"]["unexplained"] / rss, totals["named_bytes"] / totals["live_bytes"]
        print(f"| {name} | {rss / MIB:.0f} MiB | {cost} | {shares[0]:.2%} | {shares[1]:.2%} |", flush=True)


def saved_heaps(_: Namespace, scratch: Path) -> None:
    print("| Heap of | `inspect` | Its memory | With `--save-heap` | Its memory | File |\n|---|---|---|---|---|---|")
    heap = scratch / "saved.heapsnapshot"
    jobs = {"`training`, idle": workload_command("training", scratch)}
    for name, command in (jobs | {f"{count:,} objects": objects(count) for count in (10**6, 10**7)}).items():
        with Program(command) as program:
            look: list[str | Path] = [MEMATTACH, "inspect", program.pid, "-o", scratch / "look", "--overwrite"]
            alone, saving = measure(look), measure([*look, "--save-heap", heap], new_file=heap)
        print(f"| {name} | {alone} | {saving} | {heap.stat().st_size / MIB:.0f} MiB |", flush=True)
    heap.unlink()


def cores(_: Namespace, scratch: Path) -> None:
    print("| Core of | Command | Time | Private memory |\n|---|---|---|---|")
    core, output = scratch / "core", ["-o", str(scratch / "look"), "--overwrite"]
    for name, command in [("`training`", workload_command("training", scratch)), ("8 GiB", objects(10**7, 6))]:
        with Program(command) as program:
            measure([MEMATTACH, "inspect", program.pid, "--save-core", core, *output], rounds=1)
        readers: dict[str, list[str | Path]] = {
            "memattach core": [MEMATTACH, "core", core, *output],
            "memattach core --no-objects": [MEMATTACH, "core", core, "--no-objects", *output],
            "pystack core --native-all": [sys.executable, "-m", "pystack", "core", core, "--native-all"],
        }
        for title, reader in readers.items():
            print(f"| {name} | `{title}` | {measure(reader)} |", flush=True)
        core.unlink()


def reports(_: Namespace, scratch: Path) -> None:
    folder = scratch / "one"
    with Program(workload_command("training", scratch)) as program:
        with memattach(program.pid, folder, "--duration", "60") as capture:
            while capture.process.poll() is None:
                program.ask()
    for rank in range(256):
        (scratch / f"job/host-rank{rank}").mkdir(parents=True)
        (scratch / f"job/host-rank{rank}/recording.memattach").hardlink_to(folder / "recording.memattach")
    print("| Merging 256 recordings of `training` | Time | Memory |\n|---|---|---|")
    for kind in ("text", "html"):
        print(f"| `--format {kind}` | {measure([MEMATTACH, 'report', scratch / 'job', '-f', kind], 1)} |", flush=True)
    print(f"\nThe page of one has {(folder / 'report.html').stat().st_size / 1e6:.2f} MB. In seconds:", flush=True)
    subprocess.run([sys.executable, ROOT / "tests/browser/page.py", "speed", folder / "report.html"], check=True)


PARTS = {"inspect": inspection, "heaps": saved_heaps, "cores": cores, "reports": reports}
