"""The command line: `fbgemm-jit`, or `python -m fbgemm_jit`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import fbgemm_jit as fj
from fbgemm_jit.aot import builder, records
from fbgemm_jit.cli import cache, doctor
from fbgemm_jit.jit.target import host_target, named_target


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and gives the process's exit status."""
    options = vars(_parser().parse_args(arguments))
    try:
        status = options.pop("run")(**options)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (fj.Error, OSError) as error:
        print(f"fbgemm-jit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _build(lists: list[Path], target: list[str] | None, jobs: int | None) -> None:
    targets = [*map(named_target, target)] if target else [host_target()]
    builder.build_all([need for path in lists for need in records.read(path)], targets, jobs)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fbgemm-jit", description=fj.__doc__)
    parser.add_argument("--version", action="version", version=fj.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    checking = commands.add_parser("doctor", help="check that kernels build and run here")
    checking.set_defaults(run=doctor.run)

    building = commands.add_parser("build", help="build recorded kernels ahead of time")
    building.set_defaults(run=_build)
    building.add_argument(
        "lists", nargs="+", type=Path, metavar="LIST", help="a file that FBGEMM_JIT_RECORD named"
    )
    building.add_argument(
        "-t", "--target", action="append", help="such as avx2 or sm_90; by default this CPU's"
    )
    building.add_argument("-j", "--jobs", type=int, help="builds at once; by default one a core")

    caching = commands.add_parser("cache", help="look at the kernel cache, or shrink it")
    actions = caching.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("list", help="list the kernels").set_defaults(run=cache.list_all)
    showing = actions.add_parser("show", help="print a kernel's source, flags and log")
    showing.set_defaults(run=cache.show)
    showing.add_argument("name", help="any part of its name or label")
    pruning = actions.add_parser("prune", help="remove some kernels")
    pruning.set_defaults(run=cache.prune)
    pruning.add_argument(
        "--older-than", type=cache.age, metavar="AGE", help="those unused for 30d, 12h or the like"
    )
    pruning.add_argument(
        "--max-size", type=cache.size, metavar="SIZE", help="the longest unused, down to 500M or 2G"
    )
    pruning.add_argument("--stale-torch", action="store_true", help="those of any other torch")
    pruning.add_argument("--dry-run", action="store_true", help="only list them")
    actions.add_parser("clear", help="remove all kernels").set_defaults(run=cache.clear)
    return parser
