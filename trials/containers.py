"""Tries memattach on real container runtimes in the throw-away guest, and judges the captures."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from preparation import ROOT, RUNTIMES, fetch_runtimes, furnish

Summary = dict[str, Any]
# What was tried, and whether it went as it should.
Results = Iterator[tuple[str, bool]]

JOB = (ROOT / "trials/job.py").read_text().splitlines()
LEAKING_LINE = next(number for number, line in enumerate(JOB, 1) if line.endswith("# leaks"))


def summary(folder: Path) -> Summary:
    path = folder / "summary.json"
    return dict(json.loads(path.read_text())) if path.exists() else {"findings": [], "processes": []}


def first_finding(folder: Path) -> Summary:
    return dict(next(iter(summary(folder)["findings"]), {}))


def names_line(folder: Path) -> bool:
    return bool(first_finding(folder).get("site", {}).get("line") == LEAKING_LINE)


def names_leak(folder: Path) -> bool:
    return names_line(folder) and first_finding(folder).get("holder") == "__main__.kept"


def names_kill(folder: Path) -> bool:
    finding = first_finding(folder)
    return names_line(folder) and finding["kind"] == "oom" and "200 MiB, the limit of cgroup" in finding["message"]


def lives(folder: Path, runs: int) -> list[Path]:
    return [folder, *(folder / f"restart-{number}" for number in range(1, runs))]


def docker(folder: Path, _: int) -> Results:
    for case in ("host", "exec", "entry", "debug"):
        yield f"{case}: the line and the holder", names_leak(folder / case)
    for case, words in (("stopped", "is not running"), ("unknown", "no container is called")):
        yield f"{case}: the message", words in (folder / f"{case}.txt").read_text()
    for case, words in (("tmpfs", "/dev/shm"), ("cache", "page cache"), ("kernel", "the kernel")):
        whole, truth = summary(folder / case), int((folder / case / "memory.current").read_text())
        known = sum(size for part, size in whole["cgroup"]["parts"].items() if part != "other")
        yield f"{case}: the parts are {known / truth:.1%} of memory.current", abs(known / truth - 1) <= 0.02
        yield f"{case}: {whole['verdict']}", words in whole["verdict"] + first_finding(folder / case)["message"]


def kills(folder: Path, runs: int) -> Results:
    named = sum(map(names_kill, lives(folder / "oom", runs)))
    yield f"{named} of {runs} kills for memory named, each after a restart", named == runs
    killed = [summary(life) for life in lives(folder / "kill", runs)]
    spared = sum(bool(it["processes"]) and all(found["kind"] != "oom" for found in it["findings"]) for it in killed)
    yield f"{spared} of {runs} of `docker kill` followed, and not called an OOM", spared == runs


def podman(folder: Path, _: int) -> Results:
    yield "rootless: the line and the holder", names_leak(folder / "rootless")


def kubelet(folder: Path, _: int) -> Results:
    yield "containerd: the line and the holder", names_leak(folder / "containerd")
    yield "the sidecar leaves the report of the kill", any(map(names_kill, (folder / "pod").iterdir()))
    yield "a pod's container is found by its name", "cgroup" in summary(folder / "by-name")


def coredumpctl(folder: Path, _: int) -> Results:
    yield "the holder is named", first_finding(folder / "core").get("holder") == "__main__.kept"


# Each has its function in guest.sh, its judge, and the guest's version of cgroups.
PARTS: dict[str, tuple[Callable[[Path, int], Results], int]] = {
    "docker": (docker, 2),
    "kills": (kills, 2),
    "kills-v1": (kills, 1),
    "podman": (podman, 2),
    "kubelet": (kubelet, 2),
    "coredumpctl": (coredumpctl, 2),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memattach", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--runs", type=int, default=20, help="how often each kind of kill is tried")
    options = parser.parse_intermixed_args()
    fetch_runtimes()
    failures = 0
    for part in options.parts or PARTS:
        (judge, cgroups), folder = PARTS[part], ROOT / "target/trials" / part
        shutil.rmtree(folder, ignore_errors=True)
        furnish(folder, options.memattach)
        guest = {"VM_MEMORY": "4096", "VM_SECONDS": str(900 + 90 * options.runs), "VM_CGROUPS": str(cgroups)}
        command = [str(ROOT / "scripts/vm-run"), "bash", "guest.sh", str(RUNTIMES), str(options.runs), judge.__name__]
        with (folder / "guest.log").open("w") as log:
            subprocess.run(command, cwd=folder, env=os.environ | guest, stdout=log, check=False)
        for text, is_right in judge(folder, options.runs):
            print("ok    " if is_right else "FAILED", f"{part}: {text}", flush=True)
            failures += not is_right
    return int(failures > 0)


sys.exit(main())
