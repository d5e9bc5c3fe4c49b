import sys

from fbgemm_jit.cli import main

if status := main():
    sys.exit(status)
