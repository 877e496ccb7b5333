"""Makes the sample recordings of a file format, as fixtures/recordings/README.md describes. It needs root."""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Everything runs from here, so that a sample holds no path of the machine that made it.
JOB = Path("/tmp/job")
MEMATTACH = str(JOB / "memattach")
PYTHON = str(JOB / "env/python3.12/bin/python")
ENVIRONMENT = {"PATH": "/usr/bin:/bin:/usr/sbin", "HOME": str(JOB), "PYTHONDONTWRITEBYTECODE": "1"}
TORCH = {"PYTHONPATH": str(JOB / "env/tools/lib/python3.12/site-packages")}
DRIVER = {"LD_LIBRARY_PATH": str(JOB), "CUDA_SIM_BOOKS": str(JOB / "books")}
TORCH_ON_GPU = TORCH | DRIVER | {"LD_PRELOAD": str(JOB / "libcudart-sim.so")}

started: list[subprocess.Popen[str]] = []


def run(*command: str, env: dict[str, str] | None = None, check: bool = True) -> None:
    subprocess.run(command, env=ENVIRONMENT | (env or {}), check=check, stdout=subprocess.DEVNULL)


def start(*command: str, env: dict[str, str] | None = None) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    environment = ENVIRONMENT | (env or {})
    started.append(subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True))
    return started[-1]


def compiled(name: str) -> str:
    run("cc", "-O2", "-g", "-pthread", f"{name}.c", "-o", name)
    return f"./{name}"


class Program:
    """A fixture that prints `READY <pid>`, and answers each line of input with one line."""

    def __init__(self, *command: str, env: dict[str, str] | None = None) -> None:
        self.process = start(*command, env=env)
        assert self.process.stdout
        self.pid = self.process.stdout.readline().split()[1]

    def order(self, *lines: str) -> None:
        assert self.process.stdin and self.process.stdout
        for line in lines:
            print(line, file=self.process.stdin, flush=True)
            assert self.process.stdout.readline(), f"the program has ended at {line}"


class Recorder:
    def __init__(self, *arguments: str, output: str = "capture", through: tuple[str, ...] = ()) -> None:
        self.process = start(*through, MEMATTACH, *arguments, "-o", output, env=DRIVER)
        self.await_message("Recording", "Watching")

    def await_message(self, *starts: str) -> None:
        assert self.process.stderr
        assert any(line.startswith(starts) for line in self.process.stderr), f"memattach never said {starts}"

    def interrupt(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.finish()

    def finish(self) -> None:
        said = self.process.communicate()[1]
        assert self.process.returncode == 0, said


def long() -> None:
    program = Program(PYTHON, "orders.py")
    program.order("import time; log = b'x' * (4 << 20)")
    Path("service.py").write_text(
        "for request in range(1500):\n    kept.append(b'x' * 40_000)\n    log += b'y' * 10_000\n    time.sleep(0.1)\n"
    )
    recorder = Recorder(program.pid, "--duration", "140")
    program.order("exec(compile(open('service.py').read(), os.path.abspath('service.py'), 'exec'))")
    recorder.finish()


def gap() -> None:
    program = Program(compiled("allocators"))
    recorder = Recorder(program.pid)
    program.order("small_malloc", "reserve")
    recorder.process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    program.order("release", "by_calloc")
    recorder.process.send_signal(signal.SIGCONT)
    time.sleep(1)
    program.order("new_thread")
    recorder.interrupt()


def killed_recorder() -> None:
    recorder = Recorder(Program(PYTHON, "habits.py", "recopy").pid)
    time.sleep(3.5)
    recorder.process.kill()
    recorder.process.wait()


def crowd() -> None:
    recorder = Recorder(Program(PYTHON, "many_workers.py", "100", "leak").pid)
    time.sleep(2.5)
    recorder.process.kill()
    recorder.process.wait()


def takeover() -> None:
    program = Program(compiled("generated"))
    first = Recorder(program.pid)
    program.order("bare", "framed")
    # With a /proc of its own, as in another container, the second does not see the first one's lock.
    second = Recorder(program.pid, output="second", through=("unshare", "--mount", "--mount-proc"))
    first.finish()
    second.interrupt()


def seccomp() -> None:
    program = Program(PYTHON, "orders.py")
    recorder = Recorder(program.pid)
    program.order("hold()", "forbid_gettid(); hold()")
    recorder.finish()


def page_faults() -> None:
    program = Program(PYTHON, "orders.py")
    program.order(
        "import mmap, signal, time; old = mmap.mmap(-1, 32 << 20, mmap.MAP_PRIVATE)",
        "data = bytearray(b'x') * (32 << 20)",
        "shared = mmap.mmap(-1, 32 << 20); gone, alive = os.pipe()",
        "os.fork() or (os.close(alive), os.read(gone, 1), os._exit(0))",
    )
    recorder = Recorder(program.pid, "--no-probes")
    for step in range(32):
        part = f"[{step} << 20 : {step + 1} << 20]"
        program.order(f"row = b'y' * (1 << 20); old{part} = shared{part} = data{part} = row; kept.append(row)")
        time.sleep(0.1)
    recorder.interrupt()


def processes() -> None:
    Path("job.py").write_text(
        "import multiprocessing, os, subprocess, sys, time\n"
        "kept = []\n"
        "def work(size):\n"
        "    for _ in range(20):\n"
        "        kept.append(b'x' * size)\n"
        "        time.sleep(0.1)\n"
        "workers = [multiprocessing.Process(target=work, args=[size << 20]) for size in (1, 2)]\n"
        "for worker in workers:\n"
        "    worker.start()\n"
        "subprocess.run(['sleep', '1'])\n"
        "work(1 << 19)\n"
        "for worker in workers:\n"
        "    worker.join()\n"
        "os.execv(sys.executable, [sys.executable, '-c', "
        "'import time; kept = bytes([1]) * (8 << 20); time.sleep(1)'])\n"
    )
    run(MEMATTACH, "run", "-o", "capture", "--", PYTHON, "job.py", env={"RANK": "3"})
    # A rank writes into a folder of its own.
    next(Path("capture").rglob("recording.memattach")).rename("capture/recording.memattach")


def signalled() -> None:
    script = "import os, time; kept = b'x' * (32 << 20); time.sleep(1); os.kill(os.getpid(), 15)"
    run(MEMATTACH, "run", "-o", "capture", "--", PYTHON, "-c", script, check=False)


def watch() -> None:
    program = Program(PYTHON, "orders.py")
    program.order("import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))")
    watcher = Recorder("watch", program.pid, "--rss", "60M")
    watcher.process.send_signal(signal.SIGUSR1)
    watcher.await_message("Captured")
    program.order("hold()")
    watcher.await_message("Captured")
    program.order("exec(compile('try: bytearray(1 << 50)\\nexcept MemoryError: pass', 'greedy.py', 'exec'))")
    watcher.await_message("Captured")
    watcher.interrupt()


def oom_kill() -> None:
    script = """
        cp memattach glutton.py /var/tmp && cd /var/tmp && mkdir /sys/fs/cgroup/job && hostname example
        echo 200M >/sys/fs/cgroup/job/memory.max && echo $$ >/sys/fs/cgroup/job/cgroup.procs
        ./memattach run --watch -o capture -- /usr/bin/python3 glutton.py slow </dev/null
        cp -r capture "$OLDPWD"
    """
    run(str(ROOT / "scripts/vm-run"), "bash", "-c", script)


def polling() -> None:
    run("cc", "-O2", "sandbox.c", "-o", "sandbox", "-lseccomp")
    Path("filler.py").write_text("for _ in range(60):\n    kept.append(b'x' * (4 << 20))\n    time.sleep(0.05)\n")
    program = Program(PYTHON, "orders.py")
    program.order("import time")
    recorder = Recorder(program.pid, "--no-probes", through=("./sandbox", "refuse", "perf_event_open"))
    time.sleep(1)
    program.order("exec(compile(open('filler.py').read(), os.path.abspath('filler.py'), 'exec'))")
    recorder.interrupt()


def cgroup() -> None:
    run(str(ROOT / "scripts/vm-run"), "bash", "guest_cgroup.sh")
    shutil.rmtree("look")


def aarch64() -> None:
    script = "echo example >/proc/sys/kernel/hostname && memattach demo -o capture"
    # With this machine's environment, since the guest's memattach is built first.
    subprocess.run([ROOT / "scripts/vm-run", "--arch", "aarch64", "bash", "-c", script], check=True)


def training() -> None:
    program = Program(PYTHON, "train_step.py", env=TORCH)
    program.order("job = transformer(); job.train(1)")
    recorder = Recorder(program.pid)
    program.order("job.train(5); loss = job.loss()")
    recorder.interrupt()


def inspection() -> None:
    program = Program(PYTHON, "adam_step.py", env=TORCH)
    program.order(
        "import numpy; corner = numpy.ones(1 << 20)[:10]; loss = model(torch.ones(512, 1024)).tanh().sum()",
        "import gc; gc.disable(); cycle = [b'x' * (4 << 20)]; cycle.append(cycle); del cycle",
    )
    run(MEMATTACH, "inspect", program.pid, "--pause", "-o", "capture")


def core() -> None:
    run(MEMATTACH, "inspect", Program(PYTHON, "holders.py").pid, "--save-core", "core", "-o", "second")
    run(MEMATTACH, "core", "core", "-o", "capture")


def record_a_gpu_leak() -> Recorder:
    program = Program(PYTHON, "on_gpu.py", env=TORCH_ON_GPU)
    program.order("model = torch.nn.Linear(512, 512).cuda(); staging = torch.ones(5 * MIB).pin_memory()")
    recorder = Recorder(program.pid, "--cuda-trace", "20")
    program.order("leak()")
    return recorder


def gpu_leak() -> None:
    record_a_gpu_leak().interrupt()


def gpu_killed_recorder() -> None:
    recorder = record_a_gpu_leak()
    time.sleep(2)
    recorder.process.kill()
    recorder.process.wait()


def gpu_streams() -> None:
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    program = Program(PYTHON, "on_gpu.py", env=TORCH_ON_GPU | settings)
    program.order("start(); shuffle(1, 100); torch.cuda.memory._record_memory_history(context=None, stacks='python')")
    recorder = Recorder(program.pid)
    program.order("shuffle(2, 150); torch.cuda.memory._snapshot(); torch.cuda.empty_cache(); shuffle(3, 50)")
    recorder.interrupt()


def gpu_driver() -> None:
    program = Program(compiled("driver_calls"), env=DRIVER)
    recorder = Recorder(program.pid)
    program.order("go")
    recorder.interrupt()


def gpu_refusal() -> None:
    program = Program(compiled("driver_calls"), env=DRIVER)
    recorder = Recorder(program.pid)
    program.order("refusal")
    recorder.interrupt()


def cuda_oom() -> None:
    program = Program(PYTHON, "on_gpu.py", env=TORCH_ON_GPU)
    watcher = Recorder("watch", program.pid)
    program.order("empty(30 * MIB); torch.cuda.empty_cache(); survive()")
    watcher.await_message("Captured")
    watcher.interrupt()


def two_gpus() -> None:
    program = Program(PYTHON, "on_gpu.py", env=TORCH_ON_GPU)
    recorder = Recorder(program.pid)
    program.order("kept += [empty(40 * MIB, 1) for _ in range(3)]", "leak()", "fail(4000 * MIB, 1)")
    recorder.interrupt()


def forks() -> None:
    Path("forks.py").write_text(
        "import os, sys, time\n"
        "captions = [f'caption {number} ' * 9 for number in range(500_000)]\n"
        "def fork(seconds):\n"
        "    if os.fork() == 0:\n"
        "        own = b'x' * (100 << 20 if seconds > 2 else 1)\n"
        "        time.sleep(seconds)\n"
        "        os._exit(0)\n"
        "for seconds in (2, 9, 9):\n"
        "    fork(seconds)\n"
        "print('READY', os.getpid(), flush=True)\n"
        "os.wait()\n"
        "time.sleep(9)\n"
    )
    Recorder(Program(PYTHON, "forks.py").pid, "--duration", "5").finish()


def sections() -> None:
    run(MEMATTACH, "run", "-o", "capture", "--", PYTHON, "package/sections.py", env={"PYTHONPATH": str(JOB / "python")})


SCENARIOS: list[Callable[[], None]] = [
    *(gap, killed_recorder, takeover, seccomp, page_faults, processes, signalled, watch, inspection, core),
    *(gpu_leak, gpu_killed_recorder, gpu_streams, gpu_driver, gpu_refusal, cuda_oom, oom_kill, long, crowd, training),
    *(sections, two_gpus, forks, cgroup, polling, aarch64),
]


def prepare_job_folder(memattach: Path) -> None:
    socket.sethostname("example")
    JOB.mkdir(exist_ok=True)
    run("mount", "-t", "tmpfs", "tmpfs", str(JOB))
    shutil.copytree(ROOT / "fixtures/programs", JOB, dirs_exist_ok=True)
    shutil.copytree(ROOT / "fixtures/cuda-sim", JOB / "cuda-sim")
    shutil.copytree(ROOT / "python", JOB / "python")
    (JOB / "env").mkdir()
    run("mount", "--bind", "-o", "ro", str(ROOT / "target/env"), str(JOB / "env"))
    run("strip", "-g", str(memattach), "-o", MEMATTACH)
    os.chdir(JOB)
    run("cuda-sim/build", str(JOB))


def make_sample(scenario: Callable[[], None], sample: Path) -> None:
    try:
        scenario()
    finally:
        while started:
            process = started.pop()
            process.kill()
            process.wait()
    shutil.copyfile("capture/recording.memattach", sample)
    with sample.with_suffix(".summary.json").open("w") as summary:
        subprocess.run([MEMATTACH, "report", sample, "--format", "json"], stdout=summary, check=True)
    for folder in ["capture", "second"]:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    scenarios = {scenario.__name__.replace("_", "-"): scenario for scenario in SCENARIOS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memattach", type=Path, help="the build that writes the samples")
    parser.add_argument("folder", type=Path, help="where they go")
    parser.add_argument("--only", nargs="+", choices=scenarios, default=list(scenarios))
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:
        os.execvp("unshare", ["unshare", "--mount", "--uts", sys.executable, *sys.argv, "--unshared"])
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    prepare_job_folder(options.memattach.resolve())
    for name in options.only:
        print(name, flush=True)
        make_sample(scenarios[name], folder / f"{name}.memattach")


main()
