import argparse
import logging

import torch

from benchmarks import gpu, scaling, shapes, startup, throughput

PARTS = ("main", "further", "scaling", "startup")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--parts", nargs="+", choices=(*PARTS, "gpu"), default=PARTS)
    parser.add_argument("--shapes", nargs="+", help="only the shapes with these names")
    every_thread = torch.get_num_threads()
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({every_thread, 1})[::-1])
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the wheel logs each module that it makes

    for part in options.parts:
        print(f"\n## {part}\n")
        torch.set_num_threads(every_thread)
        if part == "scaling":
            scaling.run()
        elif part == "gpu":
            gpu.run()
        elif part == "startup":
            startup.run()
        else:
            group = shapes.MAIN if part == "main" else shapes.FURTHER
            chosen = [s for s in group if not options.shapes or s.name in options.shapes]
            throughput.run(chosen, options.threads)


if __name__ == "__main__":
    main()
