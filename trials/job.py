"""The job of the container trials. It waits for the file /work/go, and then does what its argument names."""

import os
import socket
import sys
import time
from typing import Any

MIB = 1 << 20
kept: list[Any] = []


def leak(most: int = 140) -> None:
    while len(kept) < most:
        kept.append(b"x" * MIB)  # leaks
        time.sleep(0.1)
    open("/work/grown", "w").close()


def exhaust() -> None:
    leak(1000)


def tmpfs() -> None:
    with open("/dev/shm/spool", "wb") as file:
        for _ in range(170):
            file.write(b"x" * MIB)
    open("/work/grown", "w").close()


def cache() -> None:
    with open("/large", "rb") as file:
        for _ in range(170):
            file.read(MIB)
    open("/work/grown", "w").close()


def kernel() -> None:
    """What nobody reads from a socket waits in the kernel's own memory."""
    for _ in range(1000):
        kept.append(socket.socketpair())
        kept[-1][0].send(b"x" * 100_000)
    open("/work/grown", "w").close()


deadline = time.monotonic() + 900
open("/work/ready", "w").close()
while not os.path.exists("/work/go") and time.monotonic() < deadline:
    time.sleep(0.1)
os.remove("/work/go")
globals()[sys.argv[1]]()
while not os.path.exists("/work/stop") and time.monotonic() < deadline:
    time.sleep(0.1)
