"""Peak memory on the CPU, and what the lossy savings cost.

    python benchmarks/memory.py wan        # a LoRA of Wan 14B: needs 30 GB of disk and 22 GB of memory
    python benchmarks/memory.py rounding   # the held-out loss on each type of frozen base
    python benchmarks/memory.py ranks      # DDP and FSDP beside the estimate; four DDP ranks need 20 GB
    python benchmarks/memory.py families   # the estimates for each open model at its published size
    python benchmarks/memory.py sequence   # a rank's activations and traffic when clips are split
    python benchmarks/memory.py clusters   # the estimates for Wan 14B at 720p, on 8 to 512 GPUs

Without a name it makes all tables. TMPDIR says where their files go.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from peaks import families, ranks, rounding, sequence, wan


def case(text: str) -> tuple[str, int]:
    kind, blocks = text.split(":")
    return kind, int(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument(
        "--cases",
        type=case,
        nargs="+",
        default=[("int8", 40), ("bf16", 20)],
        metavar="TYPE:BLOCKS",
        help="for wan. The real model has 40 blocks, which in bf16 are 28.6 GB (default: int8:40 bf16:20)",
    )
    parser.add_argument("--base", type=Path, help="for rounding: a finished run of the default recipe")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--strategies", nargs="+", default=["ddp", "fsdp"])
    parser.add_argument("--memory-gb", type=float, default=24, help="for families: the card")
    options = parser.parse_args()
    tables = {
        "wan": partial(wan.table, cases=options.cases),
        "rounding": partial(rounding.table, base=options.base),
        "ranks": partial(ranks.table, strategies=options.strategies, ranks=options.ranks),
        "families": partial(families.table, memory_gb=options.memory_gb),
        "sequence": partial(sequence.table, degrees=options.ranks),
        "clusters": sequence.plans,
    }
    if unknown := set(options.tables) - tables.keys():
        parser.error(f"no table is called {min(unknown)}; choose from {', '.join(tables)}")
    for name in options.tables or tables:
        with tempfile.TemporaryDirectory() as scratch:
            for number, row in enumerate(tables[name](Path(scratch))):
                print("| " + " | ".join(row) + " |" + f"\n|{'---|' * len(row)}" * (number == 0), flush=True)
        print()


if __name__ == "__main__":
    main()
