"""``python -m nccl``."""

import sys

from nccl._cli import main

if __name__ == "__main__":
    sys.exit(main())
