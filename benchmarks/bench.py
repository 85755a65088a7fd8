"""Cineloom beside its peers, on the CPU. It prints the tables of docs/performance.md.

    python benchmarks/bench.py                # every row; run nothing else meanwhile
    python benchmarks/bench.py unet decode    # some of them

Each process has one thread, and both sides have the allocator settings that training uses.
"""

import argparse

import torch
from speed import decode, loop, optimizers, ranks, recomputing, saving, transformer, unet, update, wan
from speed.timing import HEADER

from cineloom.engine.launch.allocator import keep_freed_memory
from cineloom.utils.libraries import library

ROWS = {
    "unet": unet.rows,
    "transformer": transformer.rows,
    "update": update.rows,
    "wan": wan.rows,
    "decode": decode.rows,
    "balance": ranks.balance,
    "scaling": ranks.scaling,
    "saving": saving.rows,
    "loop": loop.rows,
    "recomputing": recomputing.rows,
    "optimizers": optimizers.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    names = parser.parse_args().rows or list(ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; there are {', '.join(ROWS)}")
    torch.set_num_threads(1)
    keep_freed_memory()
    library("diffusers")  # a plain import would ask the hub for a kernel
    print(HEADER)
    for name in names:
        for row in ROWS[name]():
            print(row, flush=True)


if __name__ == "__main__":
    main()
