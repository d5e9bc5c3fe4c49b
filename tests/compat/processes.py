"""What the tests' child processes share."""

import sys
from pathlib import Path

# Where the Makefile puts the newest TorchRec, beside the environment's own.
NEWEST = Path(sys.prefix, "newest")

ENVIRONMENT = {
    # Waiting threads spin, which is slow on a busy machine.
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
