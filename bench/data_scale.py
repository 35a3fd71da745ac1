#!/usr/bin/env python3
"""Shows how the time and the memory of loading data grow with its size.

    data_scale.py DIR TEXT.jsonl MODEL

It writes files into DIR: the text as Parquet, once and ten times over, and 100,000 and a million chats that
are cut from it. Each is loaded by `flashtape plan`, which reads its data as `train` does. For the text,
that learns a BPE too. MODEL is a chat model's folder or name.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

PROGRAM = Path(os.environ.get("FLASHTAPE_PROGRAM", Path(__file__).parents[1] / "build" / "flashtape"))


def write_chats(path: Path, documents: list[str], count: int) -> None:
    dice = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        text = dice.choice(documents)
        start = dice.randrange(len(text) - 100)
        return {"role": role, "content": text[start : start + dice.randint(20, most)]}

    with path.open("w") as file:
        for _ in range(count):
            turns = [[message("user", 200), message("assistant", 600)] for _ in range(dice.randint(1, 3))]
            file.write(json.dumps({"messages": sum(turns, [])}) + "\n")


def measure(data: Path, *flags: str) -> None:
    start = time.perf_counter()
    command = [
        "/usr/bin/time",
        "-f",
        "%M",
        str(PROGRAM),
        "plan",
        "--device",
        "cpu",
        "--data",
        str(data),
        *flags,
    ]
    kilobytes = subprocess.run(command, check=True, capture_output=True, text=True).stderr.split()[-1]
    print(
        f"{data.name}: {time.perf_counter() - start:.1f} s, peak {int(kilobytes) * 1024 / 1e6:.0f} MB",
        flush=True,
    )


def main(folder: Path, text: Path, model: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    documents = [json.loads(line)["text"] for line in text.open()]
    for times in (1, 10):
        table, chats = folder / f"text-{times}.parquet", folder / f"chats-{100_000 * times}.jsonl"
        if not chats.exists():
            pq.write_table(pa.table({"text": documents * times}), table)  # in one row group
            write_chats(chats, documents, 100_000 * times)
        measure(table, "--preset", "modern", "--depth", "2")
        measure(chats, "--init", model, "--lora", "8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
