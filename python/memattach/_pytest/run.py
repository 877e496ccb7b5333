"""The one recording of a pytest run, and its tables."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import pytest

from .._recorder import Recorder, RecorderError, allow_tracing_by, ask
from .._recording import read_summary
from .._sections import is_recorded

ROWS_SHOWN = 5
SMALLEST_SHOWN = 64 << 10
# In seconds. The recorder finds a new process by looking, so a worker can only ask until it has been found.
PATIENCE = 30
POLLING = 0.01


class Connection:
    """The way to the recorder, or why there is none."""

    address: str | None = None
    error = "the recording has not begun"

    def ask(self, question: dict[str, Any]) -> dict[str, Any]:
        if self.address is None:
            raise RecorderError(self.error)
        return ask(self.address, question)


class Run(Connection):
    """In pytest's main process."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.owner = os.getpid()
        self.has_begun = False
        self.recorder: Recorder | None = None
        self.folder: Path | None = None
        self.summary: dict[str, Any] | None = None

    def begin(self) -> None:
        if self.has_begun or self.config.getoption("collectonly"):
            return
        self.has_begun = True
        try:
            self.recorder = Recorder(["--listen", "--overwrite", *self.output()])
            self.address = self.recorder.socket
        except (RecorderError, OSError) as error:
            self.error = str(error)

    def output(self) -> list[str]:
        chosen = self.config.getoption("memattach")
        if chosen:
            return [f"--output={self.config.invocation_params.dir / os.path.expanduser(chosen)}"]
        return [f"--output={self.config.cache.mkdir('memattach')}"] if hasattr(self.config, "cache") else []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self.begin()
        node.workerinput["memattach"] = [self.recorder and self.recorder.pid, self.address, self.error]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        """What collecting the tests has imported is no part of the recording."""
        self.begin()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder and os.getpid() == self.owner:
            try:
                self.folder, _ = recorder.finish()
                self.summary = read_summary(self.folder)
            except (RecorderError, OSError) as error:
                self.error = str(error)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.has_begun:
            return
        terminalreporter.section("memattach")
        if self.summary is None or self.folder is None:
            terminalreporter.line(f"Warning: there is no memory report: {self.error}", yellow=True)
            return
        sections = [section for process in self.summary["processes"] for section in process.get("sections", [])]
        tests = [section for section in sections if section["depth"] == 0 and "::" in section["name"]]
        lines = table("Highest peak above the test's start", tests, "peak")
        lines += table("Most still held at the test's end", tests, "growth")
        for line in [*lines, self.summary["verdict"], f"Report: {self.folder / 'report.html'}"]:
            terminalreporter.line("".join(letter if letter.isprintable() else "?" for letter in line))


class Worker(Connection):
    """In a worker of pytest-xdist."""

    def __init__(self, config: Any) -> None:
        self.recorder_pid, self.address, self.error = config.workerinput["memattach"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if self.address is None:
            return
        allow_tracing_by(self.recorder_pid)
        deadline = time.monotonic() + PATIENCE
        try:
            while not is_recorded():
                if time.monotonic() > deadline:
                    raise RecorderError("this worker could not be recorded")
                self.ask({"follow": os.getpid()})
                time.sleep(POLLING)
        except RecorderError as error:
            self.address, self.error = None, str(error)


def table(heading: str, tests: list[dict[str, Any]], figure: str) -> list[str]:
    def at_least(test: dict[str, Any]) -> int:
        """The highest of thousands of estimates would mostly be those with the largest errors."""
        return int(test[figure] - test[f"{figure}_error"])

    lines = []
    for test in sorted(tests, key=at_least, reverse=True)[:ROWS_SHOWN]:
        if at_least(test) >= SMALLEST_SHOWN:
            site = test.get(f"{figure}_site", {})
            place = f"  ({Path(site['file']).name}:{site['line']})" if "line" in site else ""
            lines.append(f"{amount(test[figure], test[f'{figure}_error']):>15}  {test['name']}{place}")
    return [heading, *lines, ""] if lines else []


def amount(size: int, error: int) -> str:
    """As the command writes it."""
    value, units = size / 1024, ["KiB", "MiB", "GiB", "TiB"]
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1024, units[1:]
    decimals = 2 if value < 9.995 else 1 if value < 99.95 else 0
    spread = f" ±{error / size:.0%}" if error > size / 200 else ""
    return f"{value:.{decimals}f} {units[0]}{spread}"
