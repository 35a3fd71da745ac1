#!/usr/bin/env python3
"""Times `flashtape tokenize` beside the tokenizers package, and on texts of 10 and 100 MB.

    tokenizer_speed.py TOKENIZER_JSON TEXT...

Our time is the whole command's: loading the tokenizer, reading, encoding and writing. The package's is
that of encode_batch_fast alone, on pieces of 100 lines, so that it uses every core.
"""

import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

PROGRAM = Path(__file__).parents[1] / "build" / "flashtape"


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def ours(scratch: Path, text: str, tokenizer: str, repeats: int = 3) -> float:
    (scratch / "a.txt").write_text(text)
    command = [str(PROGRAM), "tokenize", "--tokenizer", tokenizer, "--data", "a.txt", "--out", "a.bin"]
    command.append("--overwrite")
    return best_seconds(
        partial(subprocess.run, command, cwd=scratch, check=True, capture_output=True), repeats
    )


def repeated(text: str, megabytes: int) -> str:
    data = text.encode()
    return (data * (megabytes * 10**6 // len(data) + 1))[: megabytes * 10**6].decode(errors="ignore")


def main(scratch: Path, tokenizer: str, paths: list[Path]) -> None:
    theirs = Tokenizer.from_file(tokenizer)
    texts = {path.name: path.read_text() for path in paths}
    for name, text in texts.items():
        lines = text.splitlines(keepends=True)
        pieces = ["".join(lines[i : i + 100]) for i in range(0, len(lines), 100)]
        package = best_seconds(partial(theirs.encode_batch_fast, pieces), 3)
        print(
            f"{name}: ours {ours(scratch, text, tokenizer):.2f} s, the package {package:.2f} s; "
            f"training 4,096 tokens {ours(scratch, text, 'bpe'):.2f} s"
        )
    texts["one line of random letters"] = "".join(random.Random(0).choices(string.ascii_lowercase, k=10**6))
    texts["one letter"] = "a"
    for name, text in texts.items():
        short, long = (ours(scratch, repeated(text, size), tokenizer, 1) for size in (10, 100))
        print(f"{name}: 10 MB in {short:.2f} s, 100 MB in {long:.2f} s ({long / short:.1f}×)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), str(Path(sys.argv[1]).resolve()), [Path(name) for name in sys.argv[2:]])
