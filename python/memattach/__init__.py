"""Records this process's memory with memattach, and names stretches of it.

with memattach.record("capture") as recording:
    with memattach.section("load"):
        ...
print(recording.text)
"""

from __future__ import annotations

from typing import Any

from ._recording import Recording, RecordingWarning, record
from ._sections import section

__all__ = ["Recording", "RecordingWarning", "record", "section"]


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext memattach`."""
    from ._magic import register

    register(shell)
