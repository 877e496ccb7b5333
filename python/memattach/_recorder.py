"""Starts the recorder as a child, and talks to it. `src/cli/driven.rs` is the other end."""

from __future__ import annotations

import json
import os
import selectors
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# On a busy machine, samples are worth a longer wait than the command's default.
MAX_WAIT = "1s"
# In seconds. The account of a large process may take minutes.
PATIENCE_TO_START = 60
PATIENCE = 600
PATIENCE_TO_END = 10
PR_SET_PTRACER = 0x59616D61


class RecorderError(Exception):
    pass


def find_command() -> str:
    """The one that was installed with this package, wherever that was, or else one on the PATH."""
    from importlib import metadata

    beside = metadata.distributions(name="memattach", path=[str(Path(__file__).parent.parent)])
    files = (file for distribution in beside for file in distribution.files or [] if file.name == "memattach")
    # `pip install --target` moves the command without noting that.
    candidates = [*(str(file.locate()) for file in files), str(Path(__file__).parent.parent / "bin" / "memattach")]
    for candidate in [*candidates, "memattach"]:
        command = shutil.which(candidate)
        if command:
            return command
    raise RecorderError("the memattach command is missing. Install the package again")


def allow_tracing_by(pid: int) -> None:
    """Under Yama, a child may trace its parent only with this. Without Yama, the call fails and is not needed."""
    try:
        import ctypes
    except ImportError:
        return
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


class Recorder:
    """A recorder of this process and its descendants. It is live once this is made."""

    def __init__(self, options: Sequence[str]) -> None:
        command = [find_command(), "driven", str(os.getpid()), *options]
        environment = {"MEMATTACH_MAX_WAIT": MAX_WAIT, **os.environ}
        self._unread = b""
        # We keep the reading end too, so that writing to a dead recorder raises no SIGPIPE.
        self._pipe = os.pipe()
        try:
            # In a session of its own, it does not get the Ctrl-C that is meant for the program.
            self._process = subprocess.Popen(
                command,
                stdin=self._pipe[0],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._close_pipe()
            raise RecorderError(f"cannot start {command[0]}: {error}") from None
        self.pid = self._process.pid
        try:
            allow_tracing_by(self.pid)
            ready = self._exchange(PATIENCE_TO_START)
        except BaseException:
            self._close()
            raise
        self.socket: str | None = ready["socket"]
        self.warning: str | None = ready["warning"]

    def finish(self) -> tuple[Path, str]:
        """Returns the capture's folder and the printed summary."""
        try:
            message = self._exchange(PATIENCE)
            return Path(message["folder"]), message["text"]
        finally:
            self._close()

    def _exchange(self, patience: float) -> dict[str, Any]:
        """Has the recorder take its next step, and returns what it says of that."""
        os.write(self._pipe[1], b"\n")
        remarks: list[str] = []
        while True:
            line = self._read_line(patience)
            if line is None:
                status = self._process.wait()
                fate = f"died of signal {-status}" if status < 0 else f"ended with status {status}"
                raise RecorderError(" ".join([f"the recorder {fate}.", *remarks[:2]]))
            if line.startswith("{"):
                return checked(line)
            remarks.append(line)

    def _read_line(self, patience: float) -> str | None:
        assert self._process.stdout
        output = self._process.stdout.fileno()
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            while b"\n" not in self._unread:
                if not selector.select(patience):
                    raise RecorderError(f"the recorder has not answered for {patience} s")
                more = os.read(output, 1 << 16)
                if not more:
                    return None
                self._unread += more
        line, self._unread = self._unread.split(b"\n", 1)
        return line.decode(errors="replace")

    def _close_pipe(self) -> None:
        for end in self._pipe:
            os.close(end)

    def _close(self) -> None:
        self._close_pipe()
        try:
            self._process.communicate(timeout=PATIENCE_TO_END)
        except subprocess.TimeoutExpired:
            # The probes are made for this: they give up on a recorder that is gone.
            self._process.kill()
            self._process.communicate()


def checked(line: str) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(line)
    if "error" in message:
        raise RecorderError(message["error"].replace("\n", ". ", 1))
    return message


def ask(address: str, question: dict[str, Any]) -> dict[str, Any]:
    """`src/cli/questions.rs` lists the questions."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE)
            connection.connect(address)
            connection.sendall(json.dumps(question).encode() + b"\n", socket.MSG_NOSIGNAL)
            with connection.makefile(encoding="utf-8") as answers:
                return checked(answers.readline())
    except (OSError, ValueError):
        raise RecorderError("the recorder does not answer") from None
