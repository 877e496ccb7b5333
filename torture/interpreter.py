"""Keeps changing what a thread that queues a sample must follow: frames, thread states, stacks and code.
It also marks sections.

Prints `READY <pid>`, and answers each line with `OK 0`, or with `BAD` once a result has been wrong.
"""

import ctypes
import mmap
import os
import sys
import threading

import greenlet

libc = ctypes.CDLL(None)
wrong = []


def work(depth=0):
    if depth:
        return work(depth - 1)
    total = sum(len(str(number) * 20) for number in range(10_000, 14_000))
    if total != 400_000:
        wrong.append(total)


def in_greenlets():
    def switch_back():
        for _ in range(3):
            work(5)
            greenlet.getcurrent().parent.switch()

    children = [greenlet.greenlet(switch_back) for _ in range(3)]
    while not all(child.dead for child in children):
        for child in children:
            child.switch()


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def start_of_thread(_):
    work(3)


def in_foreign_thread():
    """Its thread state lasts for one call, and its stack is the last such thread's."""
    thread = ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, start_of_thread, None)
    libc.pthread_join(thread, None)


def in_passing_code():
    exec(compile("(lambda: work(2))()", "passing.py", "exec"))


def in_deep_stacks():
    for depth in (90, 400):
        work(depth)


def in_sections():
    """Marks them as the Python package and pytest do, and unmaps a block that is not full."""
    number = libc.a64l(b"[memattach]+0 work")
    os.putenv("PYTEST_CURRENT_TEST", "a.py::test (call)")
    with mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE) as block:
        block[0] = 1
        work()
    os.unsetenv("PYTEST_CURRENT_TEST")
    libc.a64l(b"[memattach]-%d" % number)
    if libc.a64l(b"./1") != 12352 or libc.getenv(b"PYTEST_CURRENT_TEST"):
        wrong.append("a probed function")


def repeat(job):
    while True:
        job()


for job in (in_greenlets, in_foreign_thread, in_passing_code, in_deep_stacks, in_sections):
    threading.Thread(target=repeat, args=(job,), daemon=True).start()
print("READY", os.getpid(), flush=True)
for _ in sys.stdin:
    work()
    print(f"BAD {wrong}" if wrong else "OK 0", flush=True)
os._exit(0)
