"""Makes calls of operators in a process that has torch and libraries, but not the package.

python replay.py CALLS RESULTS THREADS LIBRARY...
"""

import concurrent.futures
import copy
import ctypes
import sys

import torch


def outcome(name, arguments):
    """The results and the arguments as the call leaves them, or the error."""
    namespace, _, name = name.partition("::")
    arguments = copy.deepcopy(arguments)
    try:
        results = getattr(getattr(torch.ops, namespace), name)(**arguments)
    except (RuntimeError, AttributeError) as error:
        return str(error)
    return results, arguments


def open_library(path):
    error = ctypes.CDLL(path).fbgemm_jit_library_error
    error.restype = ctypes.c_char_p
    return (error() or b"").decode()


if __name__ == "__main__":
    _, source, target, threads, *libraries = sys.argv
    errors = [*map(open_library, libraries)]
    with concurrent.futures.ThreadPoolExecutor(int(threads)) as pool:
        outcomes = [*pool.map(lambda call: outcome(*call), torch.load(source, weights_only=False))]
    assert "fbgemm_jit" not in sys.modules
    with open("/proc/self/maps") as lines:
        opened = {line.partition("memfd:fbgemm_jit ")[2].rstrip() for line in lines} - {""}
    torch.save({"errors": errors, "outcomes": outcomes, "opened": opened}, target)
