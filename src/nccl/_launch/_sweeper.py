"""A script that cleans up after a launcher that was killed before it could do so itself.

It reads process group ids until the launcher's end of the pipe closes, then kills those groups
and removes the folder given as its argument.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    for group in sys.stdin.read().split():
        with contextlib.suppress(OSError):
            os.killpg(int(group), signal.SIGKILL)

    import shutil

    shutil.rmtree(sys.argv[1], ignore_errors=True)
