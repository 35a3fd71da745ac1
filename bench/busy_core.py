#!/usr/bin/env python3
"""Training speed on idle cores, and while another process keeps one of them busy."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def busy_process(cores: list[int]) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    os.sched_setaffinity(process.pid, cores)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def tokens_per_second(command: list[str], flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        train = ["train", "--data", str(ROOT / "docs"), "--out", folder, "--device", "cpu", "--json"]
        output = subprocess.run([command[0], *train, *command[1:], *flags], capture_output=True, check=True)
    return float(json.loads(output.stdout.splitlines()[-1])["tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `flashtape train`.")
    parser.add_argument("--program", default=str(ROOT / "build" / "flashtape"))
    parser.add_argument("--baseline", help="another build of flashtape, timed in turn with this one")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cores", type=int, default=2)
    args, flags = parser.parse_known_args()
    flags = flags or ["--steps", "50"]

    cores = sorted(os.sched_getaffinity(0))[: args.cores]
    os.sched_setaffinity(0, cores)
    commands = {"--threads 1": [args.program, "--threads", "1"], "default": [args.program]}
    if args.baseline:
        commands["baseline"] = [args.baseline]
    for load, busy_on in {"idle": [], "busy, pinned": cores[-1:], "busy, unpinned": cores}.items():
        rates: dict[str, list[float]] = {name: [] for name in commands}
        with busy_process(busy_on) if busy_on else nullcontext():
            for turn in range(args.rounds):
                for name in commands if turn % 2 else reversed(commands):
                    rates[name].append(tokens_per_second(commands[name], flags))
        print(f"{load}: {statistics.median(rates['default']):.0f} tokens/s by default")
        for name in sorted(rates.keys() - {"default"}):
            # A machine's speed drifts, so only runs of the same round are compared.
            ratios = [ours / other for ours, other in zip(rates["default"], rates[name], strict=True)]
            low, median, high = statistics.quantiles(ratios)
            print(f"  {median:.2f} times {name} (quartiles {low:.2f} and {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
