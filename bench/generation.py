#!/usr/bin/env python3
"""Times generation on the CPU in Flashtape and in llama.cpp, in turns, and prints the medians.

Both write 128 tokens after 32, for one text. Flashtape's rate includes reading the prompt, and llama.cpp's
does not. llama.cpp runs the GGUF file that Flashtape exports.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from versus import print_table

WEIGHTS = ["f32", "bf16", "f16"]


def json_of(*command: object) -> Any:
    return json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--program", default=Path(__file__).parents[1] / "build" / "flashtape")
    parser.add_argument("--llama-bench", nargs="+", default=["llama-bench"], help="one or more builds of it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    common = ["--model", args.model, "--device", "cpu", "--threads", args.threads, "--json"]
    lines = [["Weights", "Flashtape, tokens/s", "Resident / weights", *args.llama_bench]]
    for weights in WEIGHTS:
        figures: dict[str, list[float]] = defaultdict(list)
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch) / "model.gguf"
            json_of(args.program, "export", "--format", "gguf", "--weights", weights, "--out", file, *common)
            for _ in range(args.rounds):
                ours = json_of(args.program, "bench", "generate", "--dtype", weights, "--repeats", 1, *common)
                figures["rate"].append(ours["tokens_per_s"])
                figures["resident"].append(ours["resident_mib"] / ours["weights_mib"])
                for peer in args.llama_bench:
                    flags = ["-p", 0, "-d", 32, "-n", 128, "-r", 1, "-t", args.threads, "-o", "json"]
                    figures[peer].append(json_of(peer, "-m", file, *flags)[0]["avg_ts"])
        lines.append([weights, *(f"{statistics.median(values):.3g}" for values in figures.values())])
    print_table(lines)


if __name__ == "__main__":
    main()
