"""Makes each test a section, and holds it to its markers."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Generator

import pytest

from .. import _sections
from .._recorder import RecorderError
from .run import Connection

FIGURES = ("peak", "growth")
UNCHECKED = "The memory budget could not be checked"


class Budgets:
    def __init__(self, config: pytest.Config, connection: Connection) -> None:
        self.connection = connection
        # Where pytest-memray is loaded, it checks its own marker.
        self.honours_memray = not config.pluginmanager.hasplugin("memray")
        if self.honours_memray:
            config.addinivalue_line("markers", "limit_memory(SIZE): pytest-memray's name for memory(peak=SIZE).")
        # Of the running test.
        self.limits: dict[str, int] = {}
        self.error: str | None = None
        self.number = 0

    def read_limits(self, item: pytest.Item) -> dict[str, int]:
        sizes = {}
        memrays = item.get_closest_marker("limit_memory") if self.honours_memray else None
        if memrays:
            limit = memrays.args[0] if memrays.args else memrays.kwargs.get("limit")
            # To pytest-memray, a megabyte has 1,024 kilobytes.
            sizes["peak"] = re.sub(r"(?i)([KMGT])B\s*$", r"\1iB", str(limit))
        # The test's own marker comes last, and overrides those of its class and module.
        for marker in reversed(list(item.iter_markers("memory"))):
            if marker.args or not marker.kwargs or not set(marker.kwargs) <= set(FIGURES):
                raise RecorderError('write the marker as memory(peak="200MiB", growth="1MiB"), with either or both')
            sizes.update(marker.kwargs)
        return {figure: self.in_bytes(size) for figure, size in sizes.items() if size is not None}

    def in_bytes(self, size: object) -> int:
        return int(self.connection.ask({"size": str(size)})["bytes"])

    @pytest.hookimpl(hookwrapper=True, trylast=True, specname="pytest_runtest_call")
    def pytest_around_test(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            self.limits, self.error = self.read_limits(item), None
        except RecorderError as error:
            self.limits, self.error = {}, str(error)
        if self.limits:
            # Earlier tests' garbage would be freed during this one, and hide what it takes.
            gc.collect()
        self.number = _sections.begin(item.nodeid, max(min(self.limits.values()), 1) if self.limits else 0)
        yield
        self.end_section()

    def end_section(self) -> int:
        number, self.number = self.number, 0
        if number:
            _sections.end(number)
        return number

    @pytest.hookimpl(trylast=True, specname="pytest_runtest_call")
    def pytest_after_test(self) -> None:
        """Runs only if the test has raised nothing."""
        if "growth" in self.limits:
            gc.collect()
        number = self.end_section()
        complaint = f"{UNCHECKED}: {self.error}" if self.error else self.check(number)
        if complaint:
            pytest.fail(complaint, pytrace=False)

    def check(self, number: int) -> str:
        lines: dict[str, list[str]] = {"kept": [], "exceeded": [], "unknown": []}
        try:
            for figure, limit in self.limits.items():
                question = {"pid": os.getpid(), "section": number, "is_of_peak": figure == "peak", "limit": limit}
                answer = self.connection.ask({"check": question})
                lines[answer["outcome"]] += answer["lines"]
        except RecorderError as error:
            lines["unknown"].append(str(error))
        if lines["exceeded"] or not lines["unknown"]:
            return "\n".join(dict.fromkeys(lines["exceeded"]))
        return "\n".join([f"{UNCHECKED}.", *lines["unknown"]])

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        is_unchecked = report.failed and report.when == "call" and UNCHECKED in report.longreprtext
        return ("error", "E", "ERROR") if is_unchecked else None
