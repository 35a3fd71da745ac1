#!/usr/bin/env python3
"""The race to a held-out loss: each entry's score against the wall time of its whole `train` process.

The course of code is made of the source files of this Python's installed packages, so it needs no download.
With PyTorch, JAX and SciPy installed, it has about 350 million characters. prose_corpus.py describes the
course of prose. A folder that has train.jsonl and val.jsonl already is used as it is.
"""

import argparse
import hashlib
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
ENTRIES = ["--preset speedrun --minutes 0.346", "--preset modern --minutes 0.575"]
VOCAB, SCORED_CONTEXT = 16384, 1024


def run(program: str, *arguments: object) -> dict[str, float]:
    """Returns the command's last line of JSON. Its notes and its errors go to the terminal."""
    output = subprocess.run(
        [program, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True
    ).stdout
    return dict(json.loads(output.splitlines()[-1]))


def collect_files(course: Path, pattern: str) -> None:
    """A file's hash gives its place, and holds one file in a hundred out. Exact copies count once."""
    paths = Path(sysconfig.get_path("purelib")).rglob(pattern)
    files = (path.read_bytes() for path in paths if path.is_file() and 200 <= path.stat().st_size <= 200_000)
    by_hash = {hashlib.sha256(data).digest(): data for data in files}
    with (course / "train.jsonl").open("w") as training, (course / "val.jsonl").open("w") as held_out:
        for digest, data in sorted(by_hash.items()):
            part = training if int.from_bytes(digest[-4:], "big") % 100 else held_out
            part.write(json.dumps({"text": data.decode(errors="replace")}) + "\n")


def prepare(program: str, course: Path, kind: str, pattern: str) -> None:
    """Writes train.bin and val.bin. A tokenizer that the folder already has is kept."""
    course.mkdir(parents=True, exist_ok=True)
    if not (course / "val.jsonl").exists():
        if kind == "prose":
            subprocess.run([sys.executable, ROOT / "bench" / "prose_corpus.py", course], check=True)
        else:
            collect_files(course, pattern)
    tokenizer = course / "train.tokenizer.json"
    for part in ["train", "val"]:
        flags = [str(tokenizer)] if tokenizer.exists() else ["bpe", "--vocab", str(VOCAB)]
        text, tokens = course / f"{part}.jsonl", course / f"{part}.bin"
        run(program, "tokenize", "--data", text, "--out", tokens, "--overwrite", "--tokenizer", *flags)


class Result(NamedTuple):
    folder: Path
    steps: float
    seconds: float
    loss: float


def print_row(entry: str, seed: object, steps: float, seconds: float, loss: float) -> None:
    print(f"| `{entry}` | {seed} | {steps:.0f} | {seconds:.1f} | {loss:.4f} |", flush=True)


def race(program: str, course: Path, suffix: str, entry: str, seed: int) -> Result:
    flags = shlex.split(entry)
    name = "-".join([*(flag.strip("-").replace("/", "-") for flag in flags), f"seed-{seed}"])
    folder, held_out = course / "runs" / name, course / f"val{suffix}"
    shutil.rmtree(folder, ignore_errors=True)
    data = ["--data", course / f"train{suffix}", "--val-data", held_out]
    start = time.monotonic()
    last = run(program, "train", *data, *flags, "--seed", seed, "--out", folder)
    seconds = time.monotonic() - start
    score = run(program, "eval", "--model", folder, "--data", held_out, "--context", SCORED_CONTEXT)
    print_row(entry, seed, last["step"], seconds, score["loss"])
    return Result(folder, last["step"], seconds, score["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder for the corpus, the runs and race.html")
    parser.add_argument("--course", choices=["code", "prose"], default="code", help="what a new folder gets")
    parser.add_argument("--files", default="*.py", help="the names of the code's files; default: *.py")
    parser.add_argument("--text", action="store_true", help="train on the text, and not on its tokens")
    parser.add_argument("--entry", action="append", help=f"flags of `train`, in quotes; default: {ENTRIES}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--program", default=str(ROOT / "build" / "flashtape"))
    args = parser.parse_args()

    if not (args.folder / "val.bin").exists():
        prepare(args.program, args.folder, args.course, args.files)
    print("| Entry | Seed | Steps | Seconds | Loss |\n|---|---|---|---|---|", flush=True)
    first_seeds = []
    for entry in args.entry or ENTRIES:
        suffix = ".jsonl" if args.text else ".bin"
        folders, *figures = zip(
            *(race(args.program, args.folder, suffix, entry, seed) for seed in args.seeds), strict=True
        )
        if len(args.seeds) > 1:
            print_row(entry, "median", *map(statistics.median, figures))
        first_seeds.append(folders[0].name)
    report = [str(Path(args.program).resolve()), "report", *first_seeds, "--out", "../race.html"]
    subprocess.run(report, cwd=args.folder / "runs", check=True)


if __name__ == "__main__":
    main()
