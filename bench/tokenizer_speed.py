#!/usr/bin/env python3
"""Times `flashtape tokenize` beside the tokenizers package, on every core that the process may use.

    tokenizer_speed.py TEXT.jsonl [TOKENIZER_JSON...]

Both train a BPE of 16,384 tokens, and encode with ours and with any others. Our times are the whole
command's, which reads the file and writes the ids; our training includes an encoding too. The package gets
the documents in memory, and its times are those of train_from_iterator and of encode_batch_fast alone. The
ids must agree.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

PROGRAM = Path(os.environ.get("FLASHTAPE_PROGRAM", Path(__file__).parents[1] / "build" / "flashtape"))
VOCAB, REPEATS, HEADER_BYTES = 16384, 3, 1024


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ours(data: Path, out: Path, *flags: object) -> None:
    command = [PROGRAM, "tokenize", "--data", data, "--out", out, "--overwrite", "--tokenizer", *flags]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def their_training(documents: list[str]) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(documents, trainer)


def compare(job: str, our_work: Callable[[], object], their_work: Callable[[], object]) -> None:
    own, other = median_seconds(our_work), median_seconds(their_work)
    print(f"{job}: ours {own:.2f} s, tokenizers {other:.2f} s, {other / own:.1f} times as fast", flush=True)


def require_same_ids(tokenizer: Tokenizer, documents: list[str], file: Path) -> None:
    end = tokenizer.token_to_id("<|endoftext|>")
    found = np.fromfile(
        file, np.uint16 if tokenizer.get_vocab_size() <= 65536 else np.uint32, offset=HEADER_BYTES
    )
    expected = np.concatenate([[end, *encoding.ids] for encoding in tokenizer.encode_batch_fast(documents)])
    if not np.array_equal(found, expected):
        sys.exit("The ids differ")


def main(scratch: Path, data: Path, others: list[Path]) -> None:
    documents = [json.loads(line)["text"] for line in data.open()]
    megabytes = sum(len(text.encode()) for text in documents) / 1e6
    print(f"{megabytes:.0f} MB on {len(os.sched_getaffinity(0))} cores")
    compare(
        "Training",
        partial(ours, data, scratch / "ours.bin", "bpe", "--vocab", VOCAB),
        partial(their_training, documents),
    )
    for file in [scratch / "ours.tokenizer.json", *others]:
        tokenizer = Tokenizer.from_file(str(file))
        compare(
            f"Encoding with {file.name}",
            partial(ours, data, scratch / "a.bin", file),
            partial(tokenizer.encode_batch_fast, documents),
        )
        require_same_ids(tokenizer, documents, scratch / "a.bin")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
