"""`%%memattach [DIR]` records one cell, and shows the verdict and the report below it."""

from __future__ import annotations

import ast
import html
import linecache
import tempfile
from typing import Any

from ._recording import Recording, record

REPORT_HEIGHT = 700


def register(shell: Any) -> None:
    def memattach(line: str, cell: str) -> object:
        """Records this cell's memory. With a folder after `%%memattach`, the capture is kept there."""
        # The empty line stands for that of the magic, so that numbers are those that the notebook shows.
        source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + shell.transform_cell(cell.lstrip("\n"))
        file = f"<ipython-input-{number_of_running_cell(shell)}-memattach>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        statements = shell.compile(tree, file, "exec")
        expression = last and shell.compile(ast.Expression(last.value), file, "eval")

        with tempfile.TemporaryDirectory() as scratch:
            recording = record(line.strip().strip("'\"") or scratch, overwrite=True)
            try:
                with recording:
                    exec(statements, shell.user_global_ns, shell.user_ns)
                    return expression and eval(expression, shell.user_global_ns, shell.user_ns)
            finally:
                show(recording)

    shell.register_magic_function(memattach, "cell")


def number_of_running_cell(shell: Any) -> int:
    """Releases of IPython differ in when they raise `execution_count`, but not in their history."""
    return len(shell.user_ns["_ih"]) - 1


def show(recording: Recording) -> None:
    from IPython.display import display

    if recording.summary is None or recording.folder is None:
        return
    page = (recording.folder / "report.html").read_text(encoding="utf-8")
    # The sandbox keeps the page's styles and scripts apart from the notebook's.
    markup = (
        f"<p><b>{html.escape(recording.summary['verdict'])}</b></p>"
        f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" title="Memory report"'
        f' style="width:100%;height:{REPORT_HEIGHT}px;border:1px solid #8884"></iframe>'
    )
    display({"text/plain": recording.text, "text/html": markup}, raw=True)
