#!/usr/bin/env python3
"""Times training steps with a packaged program and a native build, in turns, and prints the medians.

package_speed.py PACKAGED NATIVE [--device cpu] [--rounds 7]
"""

import argparse
import statistics

from versus import print_table, rows_of

CASES = {
    "cpu": ["--preset tiny", "--preset small --batch 8", "--preset small --batch 8 --dtype bf16"],
    "cuda": ["--preset tiny", "--preset speedrun", "--preset gpt2 --batch 32"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs=2)
    parser.add_argument("--device", choices=CASES, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    lines = [["Flags", "Package, ms", "Native, ms", "Package over native, by round"]]
    for case in CASES[given.device]:
        flags = ["bench", "step", *case.split(), "--device", given.device, "--json"]
        times: tuple[list[float], list[float]] = [], []
        for round_number in range(given.rounds):
            for which in (0, 1) if round_number % 2 == 0 else (1, 0):
                times[which].append(rows_of(given.programs[which], *flags)[0]["step_ms"])
        ratios = [a / b for a, b in zip(*times, strict=True)]
        spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append([f"`{case}`", *(f"{statistics.median(each):.4g}" for each in times), spread])
    print_table(lines)


if __name__ == "__main__":
    main()
