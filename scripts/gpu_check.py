"""Checks memattach on a real GPU. It needs only the memattach binary, and a Python with PyTorch to run it."""

from __future__ import annotations

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MIB = 1 << 20
MOST_OVERHEAD = 1.03

JOB = """
import ctypes, json, sys, time, torch
simulated = sys.argv[1] == "True"
# Under Yama, this lets memattach attach although it is no ancestor.
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))
# The simulated driver cannot multiply matrices.
layer = (lambda: torch.nn.PReLU(1024)) if simulated else (lambda: torch.nn.Linear(1024, 1024))
model = torch.nn.Sequential(*(part for _ in range(8) for part in (layer(), torch.nn.Tanh()))).cuda()
optimizer = torch.optim.Adam(model.parameters(), foreach=not simulated)
batch = torch.ones(2048, 1024, device="cuda")
kept = []

def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).backward(batch)
        optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - began

def leak():
    for _ in range(100):
        kept.append(torch.empty(1 << 19, device="cuda"))
        time.sleep(0.02)

def take_from_the_driver():
    return ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(64 << 20))

def exhaust():
    hoard = []
    try:
        while True:
            hoard.append(torch.empty(torch.cuda.mem_get_info()[1] // 8, dtype=torch.uint8, device="cuda"))
    except RuntimeError:
        return torch.cuda.memory_allocated()

for order in sys.stdin:
    print(json.dumps(eval(order)), flush=True)
"""


class Checker:
    def __init__(self, memattach: str, simulated: bool, folder: Path) -> None:
        self.memattach, self.simulated, self.folder, self.failures = memattach, simulated, folder, 0
        (folder / "job.py").write_text(JOB)
        command = [sys.executable, str(folder / "job.py"), str(simulated)]
        self.job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, expression: str) -> Any:
        assert self.job.stdin and self.job.stdout
        print(expression, file=self.job.stdin, flush=True)
        return json.loads(self.job.stdout.readline())

    def judge(self, what: str, found: object, expected: object, is_right: bool | None = None) -> None:
        is_right = found == expected if is_right is None else is_right
        self.failures += not is_right
        print(f"{'ok  ' if is_right else 'FAIL'} {what}: {found}, against {expected}", flush=True)

    @contextmanager
    def recording(self, *options: str) -> Iterator[dict[str, Any]]:
        """Gives a dictionary that holds the summary once the block has ended."""
        command = [self.memattach, str(self.job.pid), "-o", str(self.folder / "capture"), "--overwrite", *options]
        recorder = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        assert recorder.stderr
        said = recorder.stderr.readline()
        assert said.startswith("Recording"), said + recorder.stderr.read()
        summary: dict[str, Any] = {}
        yield summary
        recorder.send_signal(signal.SIGINT)
        said = recorder.communicate()[1]
        assert recorder.returncode == 0, said
        summary.update(json.loads((self.folder / "capture/summary.json").read_text()))
        for warning in summary["warnings"]:
            print("     warning:", warning)

    def check_totals(self) -> None:
        with self.recording() as summary:
            self.ask("train(5), leak()")
        process, first = summary["processes"][0], (summary["findings"] or [{}])[0]
        device = process.get("cuda", [{}])[0]
        print("    ", json.dumps(device))
        self.judge("allocated", device.get("allocated"), self.ask("torch.cuda.memory_allocated()"))
        self.judge("reserved", device.get("reserved"), self.ask("torch.cuda.memory_reserved()"))
        sizes = {tensor["name"]: tensor["bytes"] for tensor in process["tensors"]}
        moment = sizes.get("optimizer.state[model[0].weight].exp_avg")
        self.judge("a named tensor", moment, self.ask("model[0].weight.numel() * 4"))
        self.judge("the leak", [first.get("kind"), first.get("holder")], ["growth", "__main__.kept"])
        self.judge("its MiB", round(first.get("bytes", 0) / MIB), 200, abs(first.get("bytes", 0) / MIB - 200) < 40)
        if not self.simulated:
            query = ["nvidia-smi", "--query-compute-apps=used_memory", "--format=csv,noheader,nounits"]
            listed = [int(word) for word in subprocess.check_output(query, text=True).split() if word.isdigit()]
            ours = device.get("process_total", 0) // MIB
            self.judge("MiB in all, by nvidia-smi", ours, listed, any(abs(ours - size) <= 2 for size in listed))

    def check_driver_calls(self) -> None:
        with self.recording() as summary:
            self.ask("torch.cuda.empty_cache(), kept.append(torch.ones(8 << 20).pin_memory())")
            self.ask("take_from_the_driver()")
        process = summary["processes"][0]
        self.judge("another library's bytes", process["cuda"][0]["account"].get("other_libraries"), 64 * MIB)
        self.judge("pinned bytes", process["account"].get("pinned_host"), 32 * MIB)

    def check_oom(self) -> None:
        with self.recording() as summary:
            allocated = self.ask("exhaust()")
        self.judge("the first finding", [it["kind"] for it in summary["findings"][:1]], ["oom"])
        self.judge("allocated then", summary["processes"][0]["cuda"][0].get("oom", {}).get("allocated"), allocated)

    def check_overhead(self) -> None:
        order, ratios = f"train({round(3 / self.ask('train(100)') * 100)})", []
        for _ in range(4):
            before = self.ask(order)
            with self.recording("--no-account"):
                # Every stack is taken at first, so this measures what a long recording costs.
                self.ask(order)
                during = self.ask(order)
            ratios.append(2 * during / (before + self.ask(order)))
        ratio = statistics.median(ratios)
        self.judge("time while recorded", round(ratio, 3), MOST_OVERHEAD, ratio <= MOST_OVERHEAD)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memattach", nargs="?", default="memattach")
    parser.add_argument("--simulated", action="store_true", help="for the driver in fixtures/cuda-sim: no times")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checker = Checker(options.memattach, options.simulated, Path(folder))
        try:
            print(*checker.ask("train(3), torch.__version__, torch.cuda.get_device_name()")[1:])
            checker.check_totals()
            checker.check_driver_calls()
            checker.check_oom()
            if not options.simulated:
                checker.check_overhead()
        finally:
            checker.job.kill()
    print(f"{checker.failures} checks have failed" if checker.failures else "Every check has passed")
    return checker.failures > 0


sys.exit(main())
