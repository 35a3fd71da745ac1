#!/usr/bin/env python3
"""Times LoRA's step in Flashtape and then in PEFT, on a real model's shape with random weights.

    fine_tuning.py qwen3-0.6b FOLDER --steps 8x2048x1 2x2048x4 --train 200
    fine_tuning.py smollm2-135m FOLDER --steps 2x256x1 --eager

A step is BATCHxCONTEXTxACCUMULATE. The model is saved in FOLDER, unless it is there. With --train,
Flashtape also trains for that many steps on chats of mixed lengths, and its rate leaves the padding out.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from versus import HERE, Row, print_table

PEER = [sys.executable, HERE / "hf_peer.py"]


def measure(*command: object) -> Row:
    """The command's last line of JSON, with its notes and the most memory that it had resident."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as notes:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=notes)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        notes.seek(0)
        if status != 0:
            sys.exit(notes.read())
        row: Row = json.loads(output.readlines()[-1])
        return row | {"notes": notes.read(), "resident_mib": usage.ru_maxrss / 1024}


def write_chats(path: Path, count: int, context: int) -> None:
    """Lengths are log-normal around a sixth of the context. With the byte tokenizer, a letter is a token."""
    dice = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            length = min(int(dice.lognormvariate(0, 0.8) * context / 6) + 2, context - 64)
            text = "".join(dice.choices("abcdefgh ", k=length))
            print(json.dumps({"prompt": text[: length // 3], "completion": text[length // 3 :]}), file=file)


def train_on_chats(program: object, flags: list[object], steps: int, context: int) -> Row:
    with tempfile.TemporaryDirectory() as work:
        write_chats(Path(work, "chats.jsonl"), 4000, context)
        data = ["--data", Path(work, "chats.jsonl"), "--tokenizer", "byte", "--chat-format", "chatml"]
        run = ["--steps", steps, "--eval-every", 0, "--out", Path(work, "run")]
        row = measure(program, "train", *flags, *data, *run)
    return row | {
        "peak_mib": row["peak_bytes"] / 2**20,
        "padding": re.findall(r"\S+ padding", row["notes"])[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", help="as in hf_peer.py")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", nargs="+", default=["8x2048x1"])
    parser.add_argument("--train", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="time PEFT without torch.compile too")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--program", default=HERE.parent / "build" / "flashtape")
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        subprocess.run([*map(str, PEER), "save", args.shape, args.folder], check=True)

    lines = [["Step", "Program", "Tokens/s", "Peak of tensors, MiB", "Resident, MiB"]]
    for step in args.steps:
        batch, context, accumulate = map(int, step.split("x"))
        sizes: list[object] = [
            "--batch",
            batch,
            "--context",
            context,
            "--accumulate",
            accumulate,
            "--lora",
            16,
        ]
        ours = [*sizes, "--init", args.folder, "--json"]
        rows = {"Flashtape, `bench step`": measure(args.program, "bench", "step", *ours)}
        if args.train:
            trained = train_on_chats(args.program, ours, args.train, context)
            rows[f"Flashtape, `train`, {trained['padding']}"] = trained
        if not args.no_peer:
            rows["PEFT, compiled"] = measure(*PEER, "step", args.shape, *sizes)
        if args.eager:
            rows["PEFT, eager"] = measure(*PEER, "step", args.shape, *sizes, "--eager")
        for name, row in rows.items():
            figures = [row["tokens_per_s"], row["peak_mib"], row["resident_mib"]]
            lines.append([step, name, *("" if figure is None else f"{figure:,.0f}" for figure in figures)])
    print_table(lines)


if __name__ == "__main__":
    main()
