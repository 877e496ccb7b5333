"""The pytest plug-in. Without `--memattach` it only makes its option and its marker known."""

from __future__ import annotations

import pytest

OPTION = "--memattach"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("memattach").addoption(
        OPTION,
        nargs="?",
        const="",
        metavar="=DIR",
        help="Record the tests' memory, and check their `memory` markers. The reports go into DIR, or pytest's cache.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """In `pytest --memattach tests`, the last word says what to test. Only `=` gives a folder."""
    if OPTION in args:
        args[args.index(OPTION)] = f"{OPTION}="
        parsed = early_config.known_args_namespace
        if parsed.memattach:
            parsed.file_or_dir.append(parsed.memattach)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memory(peak=SIZE, growth=SIZE): with --memattach, fail the test if it takes or keeps more than that.",
    )
    if config.getoption("memattach") is not None:
        from .budgets import Budgets
        from .run import Run, Worker

        run = Worker(config) if hasattr(config, "workerinput") else Run(config)
        config.pluginmanager.register(run, "memattach-run")
        config.pluginmanager.register(Budgets(config, run), "memattach-budgets")
