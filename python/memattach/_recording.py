"""`record()`. Whatever befalls the recorder, the user's code runs as it would have."""

from __future__ import annotations

import json
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._recorder import Recorder


class RecordingWarning(UserWarning):
    """A recording has failed, or has gone into another folder."""


class Recording:
    """What `record()` gives. Its attributes are set when its `with` block ends, and stay `None` if it has failed."""

    def __init__(self, options: list[str]) -> None:
        #: `summary.json`, parsed.
        self.summary: dict[str, Any] | None = None
        #: The summary that the command prints.
        self.text: str | None = None
        #: The folder that has `report.html`.
        self.folder: Path | None = None
        #: Why it has failed.
        self.error: str | None = None
        self._options = options
        self._recorder: Recorder | None = None
        self._owner = 0

    def __enter__(self) -> Recording:
        # A program that only marks sections need not load all that this takes.
        from ._recorder import Recorder, RecorderError

        self._owner = os.getpid()
        try:
            self._recorder = Recorder(self._options)
        except (RecorderError, OSError) as error:
            self.error = str(error)
            warn(f"memattach is not recording: {error}")
        if self._recorder and self._recorder.warning:
            warn(f"memattach: {self._recorder.warning}")
        return self

    def __exit__(self, *_: object) -> None:
        from ._recorder import RecorderError

        recorder, self._recorder = self._recorder, None
        # A forked child leaves the block too.
        if recorder is None or os.getpid() != self._owner:
            return
        try:
            self.folder, self.text = recorder.finish()
            self.summary = read_summary(self.folder)
        except (RecorderError, OSError) as error:
            self.error = str(error)
            warn(f"memattach has no report: {error}")


def record(folder: str | os.PathLike[str] | None = None, *, overwrite: bool = False) -> Recording:
    """Records this process and its children for the length of a `with` block.

    The reports go into `folder`, or into a new one that is named after the program. They also go into a new one if
    `folder` holds a capture already, unless `overwrite` is set.
    """
    output = [] if folder is None else [f"--output={os.path.expanduser(folder)}"]
    return Recording(output + ["--overwrite"] * overwrite)


def read_summary(folder: Path) -> dict[str, Any]:
    summary: dict[str, Any] = json.loads((folder / "summary.json").read_bytes())
    return summary


def warn(text: str) -> None:
    try:
        warnings.warn(text, RecordingWarning, stacklevel=3)
    except RecordingWarning:
        # `-W error` must not let a profiler end the program.
        print(text, file=sys.stderr)
