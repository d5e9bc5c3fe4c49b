import argparse
import logging
from collections.abc import Callable

import torch

from benchmarks import (
    codecs,
    dlrm,
    fused,
    gpu,
    keyed,
    keyed_peers,
    library,
    limits,
    loops,
    names,
    operators,
    placement,
    scaling,
    serial,
    serving,
    shapes,
    startup,
    throughput,
    timing,
    widths,
)

PARTS = (
    "main",
    "further",
    "odd-widths",
    "widths",
    "loops",
    "names",
    "models",
    "fused",
    "keyed",
    "keyed-sizes",
    "keyed-peers",
    "serving",
    "serving-further",
    "library",
    "codecs",
    "operators",
    "files",
    "row-cache",
    "limits",
    "lopsided",
    "serial",
    "scaling",
    "dlrm",
    "startup",
)
# The parts that take no options. Those on a GPU run only if they are named.
PLAIN_PARTS: dict[str, Callable[[], None]] = {
    "models": loops.run_models,
    "keyed-sizes": keyed.run_sizes,
    "keyed-peers": keyed_peers.run,
    "row-cache": placement.run_cache,
    "lopsided": limits.run_lopsided,
    "serial": serial.run,
    "scaling": scaling.run,
    "dlrm": dlrm.run,
    "startup": startup.run,
    "gpu": gpu.run,
    "gpu-serving": gpu.run_serving,
    "gpu-codecs": codecs.run_on_gpu,
    "gpu-placement": placement.run_on_gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "--parts", nargs="+", choices=[*dict.fromkeys((*PARTS, *PLAIN_PARTS))], default=PARTS
    )
    parser.add_argument("--shapes", nargs="+", help="only the shapes or operators with these names")
    parser.add_argument("--formats", nargs="+", default=serving.FORMATS, help="for serving")
    parser.add_argument("--drop-in", action="store_true", help="time the fbgemm_gpu adapters")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    every_thread = torch.get_num_threads()
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({every_thread, 1})[::-1])
    options = parser.parse_args()
    timing.ROUNDS = options.rounds
    logging.disable(logging.WARNING)  # the wheel logs each module that it makes

    for part in options.parts:
        print(f"\n## {part}\n")
        torch.set_num_threads(every_thread)
        if part in PLAIN_PARTS:
            PLAIN_PARTS[part]()
        elif part == "codecs":
            codecs.run(options.threads)
        elif part == "widths":
            widths.run(options.threads)
        elif part == "library":
            library.run(options.shapes, options.formats)
        elif part == "keyed":
            keyed.run(keyed.SHAPES, options.threads)
        elif part == "operators":
            operators.run(options.threads, options.shapes)
        else:
            group = [*(shapes.FURTHER if part.endswith("further") else shapes.MAIN)]
            group += shapes.FURTHER if part in ("loops", "limits") else ()
            if part in ("odd-widths", "limits"):
                odd = [*map(shapes.of_widths, shapes.ODD_WIDTHS)]
                group = odd if part == "odd-widths" else group + odd
            chosen = [s for s in group if not options.shapes or s.name in options.shapes]
            if part == "files":
                placement.run_files(chosen)
            elif part == "fused":
                fused.run(chosen)
            elif part == "loops":
                loops.run_costs(chosen)
            elif part == "names":
                names.run(chosen, options.threads)
            elif part == "limits":
                limits.run(chosen, options.threads)
            elif part.startswith("serving"):
                serving.run(chosen, options.threads, options.formats, options.drop_in)
            else:
                throughput.run(chosen, options.threads, options.drop_in)


if __name__ == "__main__":
    main()
