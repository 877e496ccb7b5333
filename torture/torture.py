"""Attaches to programs that check themselves, and kills, stops and starves memattach meanwhile."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import platform
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ALLOCATORS = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"]
TRANSFERS = ["write", "writev", "terminal", "send", "sendmsg", "sendfile", "recv", "recvmsg"]
BLOCKED_TRANSFERS = list(itertools.product(TRANSFERS, ["slow", "bursts"]))
RUNNING_TRANSFERS = list(itertools.product([*TRANSFERS, "zero", "getrandom"], ["fast"]))
RESTART_SYSCALL = {"x86_64": 219, "aarch64": 128}
SIGNAL_STATE = ("SigIgn", "SigCgt", "TracerPid")
# From src/probe/layout.rs: the queue's words in the channel's header, and its tables.
SETTINGS_OFFSET, SETTINGS_SIZE = 1064, 56
TABLES_OFFSET, TABLES_SIZE = 2228 << 10, 148 << 10


class Victim:
    def __init__(self, command: Sequence[str | Path], **environment: str) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment)
        self.pid = self.process.pid
        self.folder = Path(f"/proc/{self.pid}")
        assert self.read().startswith("READY")

    def tell(self, line: str = "") -> None:
        print(line, file=self.process.stdin, flush=True)

    def has_spoken(self, patience: float = 0) -> bool:
        assert self.process.stdout
        return bool(select.select([self.process.stdout], [], [], patience)[0])

    def read(self) -> str:
        assert self.process.stdout and self.has_spoken(120), "the victim hangs"
        line: str = self.process.stdout.readline()
        assert line and not line.startswith("BAD"), f"the victim was harmed: {line or self.process.wait()}"
        return line.strip()

    def check(self, order: str = "") -> int:
        """Returns how often a call has been interrupted so far."""
        self.tell(order)
        return int(self.read().split()[1])

    def maps(self) -> list[str]:
        return (self.folder / "maps").read_text().splitlines()

    def our_mappings(self) -> int:
        return len({line for line in self.maps() if "memfd:memattach" in line})

    def fingerprint(self) -> dict[str, object]:
        """What must be as before: code, descriptors and signal state."""
        self.check("hold")
        found: dict[str, object] = {"descriptors": sorted(os.listdir(self.folder / "fd"))}
        status = (self.folder / "status").read_text().splitlines()
        found["signals"] = [line for line in status if line.startswith(SIGNAL_STATE)]
        with open(self.folder / "mem", "rb", buffering=0) as memory:
            for line in self.maps():
                if " r-xp " in line and "memfd:memattach" not in line:
                    start, end = (int(address, 16) for address in line.split()[0].split("-"))
                    found[line] = zlib.crc32(os.pread(memory.fileno(), end - start, start))
        self.tell()
        return found

    def await_call(self) -> int:
        """The number of the system call that its main thread comes to wait in."""
        while (call := (self.folder / "syscall").read_text().split()[0]) == "running":
            os.sched_yield()
        return int(call)

    def states(self) -> set[str]:
        return {(task / "stat").read_text().rsplit(")")[-1].split()[0] for task in (self.folder / "task").iterdir()}

    def __enter__(self) -> Victim:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


class Torture:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.random = options, scratch, random.Random(options.seed)
        self.finished = 0
        shared = ["-shared"]
        programs = [("victim.cpp", []), ("transfers.c", ["-lutil"]), ("lone_thread.c", [])]
        programs += [("library.c", shared), ("die_at_step.c", shared)]
        for source, flags in programs:
            compiler = "c++" if source.endswith(".cpp") else "cc"
            output = scratch / Path(source).stem
            subprocess.run([compiler, "-O2", "-fPIC", "-pthread", HERE / source, *flags, "-o", output], check=True)

    def victim(self, *scale: str, **environment: str) -> Victim:
        command: list[str | Path] = [self.scratch / "victim", str(self.options.seed), self.scratch / "library", *scale]
        return Victim(["nice", "-n", str(self.options.nice), *command], **environment)

    def start(self, victim: Victim, seconds: float, *options: str, **environment: str) -> subprocess.Popen[str]:
        command = [self.options.memattach, str(victim.pid), "--duration", str(seconds), *options]
        command += ["--overwrite", "-o", self.scratch / "capture"]
        quiet, pipe = subprocess.DEVNULL, subprocess.PIPE
        return subprocess.Popen(command, stdout=quiet, stderr=pipe, text=True, env=os.environ | environment)

    def finish(self, recorder: subprocess.Popen[str]) -> Any:
        try:
            errors = recorder.communicate(timeout=120)[1]
        except subprocess.TimeoutExpired:
            calls = [path.read_text() for path in Path(f"/proc/{recorder.pid}/task").glob("*/syscall")]
            recorder.kill()
            said = recorder.communicate()[1]
            raise AssertionError(f"memattach hangs after {self.finished} recordings, in {calls}: {said}") from None
        self.finished += 1
        assert recorder.returncode == 0, errors
        summary = json.loads((self.scratch / "capture/summary.json").read_text())
        failures = [text for text in summary["warnings"] if "probe" in text]
        assert not failures, failures
        return summary

    def record(self, victim: Victim, seconds: float = 0.04) -> Any:
        return self.finish(self.start(victim, seconds))

    def cycles(self) -> str:
        longest = 0.0
        others = [(name, self.options.cycles // 5) for name in self.options.allocators]
        for preload, count in [("", self.options.cycles), *others]:
            with self.victim(LD_PRELOAD=preload, TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD=str(2**63 - 1)) as victim:
                before, mappings, samples = victim.fingerprint(), set(), 0
                for _ in range(count):
                    sampling = self.record(victim)["sampling"]
                    samples, longest = samples + sampling["samples"], max(longest, sampling["longest_pause_seconds"])
                    assert victim.check() == 0, "epoll_wait was interrupted"
                    mappings.add(victim.our_mappings())
                assert victim.fingerprint() == before and len(mappings) == 1 and samples > count
        return (
            f"{self.options.cycles} cycles, and a fifth of that on each other allocator; longest pause {longest:.3f} s"
        )

    def time_to_attach(self) -> float:
        with self.victim() as victim:
            began, recorder = time.monotonic(), self.start(victim, 0.04)
            assert recorder.stderr and any(line.startswith("Recording") for line in recorder.stderr)
            length = time.monotonic() - began
            self.finish(recorder)
        return length

    def random_kills(self) -> str:
        strays, left = 0, self.options.kills
        # An emulated machine takes seconds to reach the first stop. The first attach also fills the caches.
        attaching = min(self.time_to_attach() for _ in range(2))
        latest = [max(0.03, attaching), max(0.12, 1.5 * attaching)]
        left_planted = 0
        while left > 0:
            # New victims too, since a first attach does more than a later one.
            with self.victim() as victim:
                before = victim.fingerprint()
                for _ in range(min(left, 10)):
                    recorder = self.start(victim, 0.04)
                    # Planting is at the start, so favour that.
                    time.sleep(self.random.uniform(0, self.random.choice(latest)))
                    recorder.kill()
                    recorder.communicate()
                    victim.check()
                    left_planted += victim.our_mappings() > 0
                self.record(victim)
                assert victim.fingerprint() == before
                strays, left = strays + victim.check(), left - 10
        assert left_planted > 0, "every kill came before the victim was touched"
        return f"{self.options.kills} kills, {left_planted} left probes; epoll_wait returned EINTR {strays} times"

    def stepwise_kills(self) -> str:
        strays, survivals, killer = 0, 0, str(self.scratch / "die_at_step")
        for step in itertools.count(self.random.randrange(self.options.stride) + 1, self.options.stride):
            with self.victim() as victim:
                before = victim.fingerprint()
                # The second time it meets what the first has left.
                for _ in range(2):
                    recorder = self.start(victim, 0.02, LD_PRELOAD=killer, DIE_AT_STEP=str(step))
                    recorder.communicate()
                    assert recorder.returncode in (0, -signal.SIGKILL)
                    survivals = survivals + 1 if recorder.returncode == 0 else 0
                    victim.check()
                self.record(victim)
                assert victim.fingerprint() == before, f"step {step}"
                strays += victim.check()
            if survivals >= 6:
                break
        assert step > 40, "the steps were not counted"
        return f"one in {self.options.stride} of about {step} steps; epoll_wait returned EINTR {strays} times"

    def lone_thread(self) -> str:
        """Other victims have sleeping threads to borrow. This one is borrowed at its work, or in a timed wait."""
        killer, restart_syscall = str(self.scratch / "die_at_step"), RESTART_SYSCALL[platform.machine()]
        for mode in ("busy", "asleep"):
            survivals = 0
            for step in itertools.count(self.random.randrange(self.options.stride) + 1, self.options.stride):
                with Victim([self.scratch / "lone_thread", mode]) as victim:
                    recorder = self.start(victim, 0.02, "--no-account", LD_PRELOAD=killer, DIE_AT_STEP=str(step))
                    recorder.communicate()
                    survivals += recorder.returncode == 0
                    self.finish(self.start(victim, 0.02, "--no-account"))
                    if mode == "busy":
                        victim.check()
                    else:
                        # Any other call would have begun its hour anew.
                        assert victim.await_call() == restart_syscall and not victim.has_spoken(), f"step {step}"
                if survivals >= 3:
                    break
        return f"one in {self.options.stride} of about {step} steps, while it computed and while it slept"

    def interrupt_transfers(self, victims: list[tuple[str, str]], count: int, kills: bool) -> tuple[int, int, int]:
        """Returns the number of attaches, of those that planted probes, and of calls that came back short."""

        def one_victim(arguments: tuple[str, str]) -> tuple[int, int, int]:
            chance = random.Random(f"{self.options.seed} {arguments}")
            attaches, planted = -(-count // len(victims)), 0
            with Victim([self.scratch / "transfers", *arguments]) as victim:
                folder = self.scratch / f"capture-{victim.pid}"
                command = [self.options.memattach, str(victim.pid), "--duration=0.04", "--overwrite", "-o", folder]
                for _ in range(attaches):
                    recorder = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                    if kills:
                        # A blocked victim is watched for most of a second first.
                        time.sleep(chance.uniform(0, chance.choice([0.03, 0.12, 0.9])))
                        recorder.kill()
                    said = recorder.communicate(timeout=120)[0]
                    assert kills or recorder.returncode == 0, said
                    planted += "No probes" not in said
                    victim.check()
                return attaches, planted, victim.check()

        # Those that are blocked leave the processors idle.
        with ThreadPoolExecutor(4 if victims == BLOCKED_TRANSFERS else 1) as pool:
            attaches, planted, short = map(sum, zip(*pool.map(one_victim, victims), strict=True))
        return attaches, planted, short

    def transfer_cycles(self) -> str:
        outcomes = []
        for name, victims in [("blocked", BLOCKED_TRANSFERS), ("running", RUNNING_TRANSFERS)]:
            count = self.options.cycles // (1 if name == "blocked" else 5)
            attaches, planted, short = self.interrupt_transfers(victims, count, kills=False)
            assert short == 0, f"{short} {name} transfers came back short"
            outcomes.append(f"{attaches} attaches to {name} transfers, {planted} with probes")
        return "; ".join(outcomes) + "; none came back short"

    def transfer_kills(self) -> str:
        """A kill between a stop and its repair leaves a short call, as docs/safety.md says. No byte may be wrong."""
        outcomes = []
        for name, victims in [("blocked", BLOCKED_TRANSFERS), ("running", RUNNING_TRANSFERS)]:
            count = self.options.kills // (1 if name == "blocked" else 5)
            kills, _, short = self.interrupt_transfers(victims, count, kills=True)
            outcomes.append(f"{kills} kills beside {name} transfers, of which {short} came back short")
        return "; ".join(outcomes)

    def stopped_recorder(self) -> str:
        longest = 0.0
        for stop in (signal.SIGSTOP, signal.SIGTSTP):
            with self.victim() as victim:
                recorder = self.start(victim, 600)
                assert recorder.stderr and recorder.stderr.readline().startswith("Recording")
                recorder.send_signal(stop)
                for _ in range(30):
                    victim.check()
                recorder.send_signal(signal.SIGCONT)
                victim.check()
                recorder.send_signal(signal.SIGINT)
                summary = self.finish(recorder)
                # Outside a terminal's process group, the kernel may discard SIGTSTP.
                assert stop == signal.SIGTSTP or "stopped or starved" in str(summary["warnings"])
                # The victim makes `new` fail on purpose, which is rightly found.
                problems = [it for it in summary["findings"] if it["severity"] == "problem" and it["kind"] != "oom"]
                assert not problems, problems
                longest = max(longest, summary["sampling"]["longest_pause_seconds"])
        return f"longest pause {longest:.3f} s"

    def stopped_victim(self) -> str:
        def await_stop(victim: Victim) -> None:
            deadline = time.monotonic() + 30
            while victim.states() != {"T"}:
                assert time.monotonic() < deadline, f"it is not stopped: {victim.states()}"

        with self.victim() as victim:
            before = victim.fingerprint()
            for during in (False, True):
                recorder = self.start(victim, 600) if during else None
                assert not recorder or recorder.stderr and recorder.stderr.readline().startswith("Recording")
                os.kill(victim.pid, signal.SIGSTOP)
                os.waitpid(victim.pid, os.WUNTRACED)
                if recorder:
                    recorder.send_signal(signal.SIGINT)
                self.finish(recorder or self.start(victim, 0.1))
                await_stop(victim)
                os.kill(victim.pid, signal.SIGCONT)
                assert victim.fingerprint() == before
        return "still stopped afterwards, and resumed correctly"

    def large_victim(self) -> str:
        with self.victim("500", "2000", "20000") as victim:
            began = time.perf_counter()
            recorder = self.start(victim, 600)
            assert recorder.stderr and recorder.stderr.readline().startswith("Recording")
            attached = time.perf_counter() - began
            report = [self.options.memattach, "report", self.scratch / "capture", "--format=folded", "--view=allocated"]
            deepest, deadline = 0, time.monotonic() + 120
            while deepest < 2000:
                assert time.monotonic() < deadline, "the deep stack was not recorded whole"
                victim.check()
                time.sleep(1)  # Leaves the processors to the two whose pauses are being measured.
                stacks = subprocess.run(report, capture_output=True, text=True).stdout.splitlines()
                deepest = max((stack.count("descend") for stack in stacks), default=0)
            recorder.send_signal(signal.SIGINT)
            sampling = self.finish(recorder)["sampling"]
            victim.check()
        pause, held = sampling["longest_pause_seconds"], sampling["overhead"]
        return f"attached in {attached:.2f} s; longest pause {pause:.3f} s; all threads' waits add up to {held:.0%}"

    def scribble_on_queue(self, victim: Victim) -> int:
        """Changes words that the probes take for addresses, lengths and offsets. Returns how many."""
        channels = [line for line in victim.maps() if " rw-s " in line and "memfd:memattach" in line]
        start = int(channels[0].split("-")[0], 16)
        with open(victim.folder / "mem", "r+b", buffering=0) as memory:
            places = []
            for first, length in [(start + SETTINGS_OFFSET, SETTINGS_SIZE), (start + TABLES_OFFSET, TABLES_SIZE)]:
                words = memoryview(os.pread(memory.fileno(), length, first)).cast("Q")
                used = [(first + 8 * index, word) for index, word in enumerate(words) if word]
                addresses = [(at, word) for at, word in used if word >> 40 and not word >> 48]
                places += self.random.sample(used, min(2, len(used)))
                places += self.random.sample(addresses, len(addresses) // 3)
            for at, word in places:
                near = word + self.random.randrange(-4096, 4096)
                changed = self.random.choice([near, near & ~7, self.random.getrandbits(64), 8]) % 2**64
                os.pwrite(memory.fileno(), changed.to_bytes(8, "little"), at)
        return len(places)

    def queued_samples(self) -> str:
        samples = scribbles = 0
        count = self.options.kills // 5
        with Victim([sys.executable, HERE / "interpreter.py"]) as victim:
            for number in range(count):
                recorder = self.start(victim, 60, "--no-account")
                assert recorder.stderr and recorder.stderr.readline().startswith("Recording")
                for _ in range(4):
                    victim.check()
                    scribbles += self.scribble_on_queue(victim) if number % 3 == 1 else 0
                if number % 3 == 2:
                    recorder.kill()
                    recorder.communicate()
                else:
                    recorder.send_signal(signal.SIGINT)
                    samples += self.finish(recorder)["sampling"]["samples"]
                victim.check()
        assert samples > count and scribbles > 0
        return f"{count} attaches with {samples} samples; a third were killed, and {scribbles} words were overwritten"

    def training(self) -> str:
        command: list[str | Path] = [sys.executable, HERE / "train.py", str(self.options.training_steps)]
        with Victim(command) as unobserved:
            unobserved.tell()
            expected = unobserved.read()
        with Victim(command) as victim:
            attaches = 0
            while attaches < self.options.training_attaches:
                victim.tell()
                while not victim.has_spoken():
                    # An account of PyTorch takes seconds, so most do without.
                    recorder = self.start(victim, 0.2, *([] if attaches % 16 == 4 else ["--no-account"]))
                    if attaches % 2:
                        time.sleep(self.random.uniform(0, 0.4))
                        recorder.kill()
                    recorder.communicate()
                    attaches += 1
                assert victim.read() == expected, "the weights differ"
        return f"weights equal bit for bit after {attaches} attaches, half of them killed"


def main() -> None:
    trials = ["cycles", "random_kills", "stepwise_kills", "stopped_recorder", "stopped_victim", "large_victim"]
    trials += ["lone_thread", "transfer_cycles", "transfer_kills", "queued_samples", "training"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memattach", type=Path)
    parser.add_argument("--trials", nargs="+", choices=trials, default=trials)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--allocators", nargs="*", default=ALLOCATORS, help="what the cycles preload in turn")
    parser.add_argument("--nice", type=int, default=0, help="lower the priority of the victim with many threads")
    parser.add_argument("--stride", type=int, default=1, help="kill at every this many steps")
    parser.add_argument("--training-steps", type=int, default=1500)
    parser.add_argument("--training-attaches", type=int, default=200, help="train again until there were this many")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torture = Torture(options, Path(scratch))
        for trial in options.trials:
            print(f"{trial}: {getattr(torture, trial)()}", flush=True)


main()
