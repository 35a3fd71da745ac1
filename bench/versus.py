#!/usr/bin/env python3
"""Times Flashtape and PyTorch one after the other, and prints their ratios as a Markdown table.

    versus.py attention [--ours flash2] [--peers cudnn flash] [--seq 1024] [--device cpu]
    versus.py step [--ours fused] [--compile [MODE]] [--recompute none block] [--preset tiny] [--device cpu]

Other flags go to both programs. A ratio above 1 means that Flashtape is faster.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
Row = dict[str, Any]


def rows_of(*command: str | Path) -> list[Row]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def print_table(lines: list[list[str]]) -> None:
    for cells in [lines[0], ["---"] * len(lines[0]), *lines[1:]]:
        print("| " + " | ".join(cells) + " |")


def shape_of(row: Row) -> tuple[int, bool, int]:
    return row["dim"], row["causal"], row["seq"]


def attention_table(ours: list[Row], theirs: list[Row]) -> None:
    """One column for each backend, in TFLOP/s forward / backward, with the first of ours as the numerator."""
    columns: dict[str, dict[tuple[int, bool, int], tuple[float, float]]] = {}
    for prefix, rows in (("", ours), ("PyTorch ", theirs)):
        for row in rows:
            flops = (2 if row["causal"] else 4) * row["batch"] * row["heads"] * row["seq"] ** 2 * row["dim"]
            rates = flops / row["fwd_ms"] / 1e9, 2.5 * flops / row["bwd_ms"] / 1e9
            columns.setdefault(prefix + row["backend"], {})[shape_of(row)] = rates
    subject, *others = columns.values()
    ratios = [
        {s: [a / b for a, b in zip(subject[s], other[s], strict=True)] for s in subject} for other in others
    ]

    lines = [["D", "Mask", "Length", *columns]]
    for shape, (forward, backward) in subject.items():
        dim, causal, length = shape
        cells = [str(dim), "causal" if causal else "none", str(length), f"{forward:.3g} / {backward:.3g}"]
        for other, ratio in zip(others, ratios, strict=True):
            cells.append("{:.3g} / {:.3g} ({:.2f}× / {:.2f}×)".format(*other[shape], *ratio[shape]))
        lines.append(cells)
    means = [[statistics.geometric_mean(r[i] for r in ratio.values()) for i in (0, 1)] for ratio in ratios]
    lines.append(["Geometric mean", "", "", "", *("{:.2f}× / {:.2f}×".format(*mean) for mean in means)])
    print_table(lines)


def step_table(ours: list[Row], theirs: Row) -> None:
    def cells(name: str, row: Row) -> list[str]:
        peak = f"{row['peak_mib']:.0f}" if row["peak_mib"] else ""
        return [name, f"{row['step_ms']:.2f}", peak, f"{theirs['step_ms'] / row['step_ms']:.2f}×"]

    print_table(
        [
            [theirs["preset"], "ms", "Peak MiB", "Ratio"],
            cells(f"PyTorch, {theirs['backend']}, {theirs['compile'] or 'eager'}", theirs),
            *(cells(f"Flashtape, {row['backend']}, recompute {row['recompute']}", row) for row in ours),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["attention", "step"])
    parser.add_argument("--ours", nargs="+", default=["fused"])
    parser.add_argument("--peers", nargs="+", default=[])
    parser.add_argument("--compile", nargs="?", const="default", help="a torch.compile mode, for a step")
    parser.add_argument("--recompute", nargs="+", default=["none"], help="Flashtape's modes, for a step")
    parser.add_argument("--program", type=Path, default=HERE.parent / "build" / "flashtape")
    args, shared = parser.parse_known_args()
    flag = "--backends" if args.what == "attention" else "--backend"
    ours = [args.program.resolve(), "bench", args.what, "--json", *shared, "--attention", *args.ours]
    theirs = [sys.executable, HERE / "torch_peer.py", args.what, *shared]
    theirs += [flag, *args.peers] if args.peers else []
    theirs += ["--compile", args.compile] if args.compile else []
    if args.what == "attention":
        attention_table(rows_of(*ours), rows_of(*theirs))
    else:
        step_table([rows_of(*ours, "--recompute", mode)[0] for mode in args.recompute], *rows_of(*theirs))


if __name__ == "__main__":
    main()
