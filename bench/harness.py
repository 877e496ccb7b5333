"""Starts the benchmark's programs and profilers."""

from __future__ import annotations

import json
import os
import re
import select
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MEMATTACH = Path(os.environ.get("MEMATTACH", ROOT / "target/release/memattach"))
WORKLOADS = ROOT / "fixtures/workloads"
# No figure may depend on a server elsewhere.
os.environ.pop("DEBUGINFOD_URLS", None)


class Program:
    """A program that prints `READY <pid>` and answers each line of input with one line."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        self.pid = next(line for line in self.process.stdout if line.startswith("READY")).split()[1]

    def ask(self) -> str:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        return str(self.process.stdout.readline())

    def time_batch(self) -> float:
        """Wall time, so that stalls count."""
        began = time.perf_counter()
        float(self.ask())
        return time.perf_counter() - began

    def end(self) -> None:
        """By closing its input, so that it ends its children too."""
        self.process.communicate()

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


class Service(Program):
    """A web service, whose batch is a number of requests from eight clients at once."""

    CLIENTS, REQUESTS = 8, 200

    def __init__(self) -> None:
        super().__init__([sys.executable, WORKLOADS / "service.py"])
        address = ("127.0.0.1", int(super().ask()))
        self.clients = [socket.create_connection(address) for _ in range(self.CLIENTS)]
        self.latencies: list[float] = []

    def ask(self) -> str:
        began, unsent = time.perf_counter(), list(range(0, 9000, 9000 // self.REQUESTS))
        sent: dict[socket.socket, float] = {}
        while unsent or sent:
            for client in self.clients:
                if unsent and client not in sent:
                    sent[client] = time.perf_counter()
                    client.sendall(b"GET /%d HTTP/1.1\r\n\r\n" % unsent.pop())
            for client in select.select(list(sent), [], [])[0]:
                if client.recv(1 << 16).endswith(b"]"):
                    self.latencies.append(time.perf_counter() - sent.pop(client))
        return str(time.perf_counter() - began)


def start_workload(name: str, scratch: Path) -> Program:
    return Service() if name == "service" else Program(workload_command(name, scratch))


class Twins:
    """Two copies of a workload that take turns. Whatever else slows the machine slows both alike."""

    def __init__(self, name: str, scratch: Path) -> None:
        self.subject, self.control = (start_workload(name, scratch) for _ in range(2))
        if name not in ("training", "workers"):  # These use every core.
            for twin in (self.subject, self.control):
                os.sched_setaffinity(int(twin.pid), {max(os.sched_getaffinity(0))})
        self.ratio(1)

    def ratio(self, seconds: float) -> float:
        """The subject's total time over the control's."""
        subject = control = 0.0
        while subject + control < seconds:
            subject += self.subject.time_batch()
            control += self.control.time_batch() + self.control.time_batch()
            subject += self.subject.time_batch()
        return subject / control

    def latency_ratio(self) -> float | None:
        """The same for a service's 99th percentile, since the last call."""
        percentiles = []
        for twin in (self.subject, self.control):
            if not isinstance(twin, Service):
                return None
            percentiles.append(statistics.quantiles(twin.latencies, n=100)[-1])
            twin.latencies.clear()
        return percentiles[0] / percentiles[1]

    def __enter__(self) -> Twins:
        return self

    def __exit__(self, *_: object) -> None:
        self.subject.__exit__()
        self.control.__exit__()


def workload_command(name: str, scratch: Path) -> list[str | Path]:
    if name != "malloc_loop":
        return [sys.executable, WORKLOADS / "workloads.py", name]
    subprocess.run(["cc", "-O2", "-o", scratch / name, WORKLOADS / "malloc_loop.c"], check=True)
    return [scratch / name]


def processor_seconds(pid: int) -> float:
    """By the clock that `clock_getcpuclockid` gives."""
    return time.clock_gettime(~pid << 3 | 2)


def with_error(ratios: Sequence[float]) -> str:
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5 if len(ratios) > 1 else float("nan")
    return f"{statistics.mean(ratios):.3f}× ±{error:.3f}"


@dataclass
class Capture:
    folder: Path
    process: subprocess.Popen[str]
    seconds_to_recording: float
    port: int
    """0 without `--listen`."""

    def summary(self) -> Any:
        return json.loads((self.folder / "summary.json").read_text())


@contextmanager
def memattach(pid: str, folder: Path, *options: str, watches: bool = False) -> Iterator[Capture]:
    """Records for as long as the block runs, or to the end of a `--duration`."""
    began = time.perf_counter()
    command: list[str | Path] = [MEMATTACH, *(["watch"] if watches else []), pid, "-o", folder, "--overwrite", *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    line = process.stderr.readline()
    serving = re.match(r"Serving http://[\d.]+:(\d+)", line)
    if serving:
        line = process.stderr.readline()
    assert line.startswith(("Recording", "Watching")), line
    try:
        yield Capture(folder, process, time.perf_counter() - began, int(serving[1]) if serving else 0)
    finally:
        if "--duration" not in options:
            process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 0, errors


@contextmanager
def memray(program: Program, scratch: Path) -> Iterator[None]:
    def run(*arguments: str | Path) -> None:
        tool = subprocess.Popen([sys.executable, "-m", "memray", *arguments, program.pid], stdout=subprocess.DEVNULL)
        # memray's code runs only when the interpreter does.
        while tool.poll() is None:
            program.ask()
        assert tool.returncode == 0

    output = scratch / "memray.bin"
    run("attach", "--native", "--force", "-o", output)
    yield
    run("detach")
    assert output.stat().st_size > 1000, "memray recorded nothing"
    output.unlink()


@contextmanager
def heaptrack(program: Program, scratch: Path) -> Iterator[None]:
    """Ends the program, which is how heaptrack finishes."""
    command: list[str | Path] = ["heaptrack", "-o", scratch / "heaptrack", "-p", program.pid]
    tool = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert tool.stdout and program.process.stdin
    assert any("injection finished" in line for line in tool.stdout), "heaptrack did not attach"
    yield
    program.process.stdin.close()
    report = tool.communicate()[0]
    counts = [int(line.split()[-1]) for line in report.splitlines() if line.strip().startswith("allocations:")]
    assert counts and counts[0] > 0, "heaptrack recorded nothing"


def private_bytes(pid: int) -> int:
    """Resident memory, mapped files aside."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon", "RssShmem")))


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {model}, Linux {os.uname().release}, Python {sys.version.split()[0]}"
