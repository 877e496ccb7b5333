"""`python -m memattach` is the command."""

import os
import signal
import sys

from ._recorder import RecorderError, find_command

try:
    command = find_command()
except RecorderError as error:
    sys.exit(f"memattach: {error}")
# Python ignores these two, and a job under `memattach run` would inherit that.
for number in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
os.execv(command, ["memattach", *sys.argv[1:]])
