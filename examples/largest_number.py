#!/usr/bin/env python3
"""A small task with one right answer, for docs/preferences.md: name the largest of some numbers.

largest_number.py write FOLDER    writes chats, pairs and prompts to train on, and prompts to test on
largest_number.py score           is a reward program for `--reward command:...`
"""

import json
import random
import re
import sys
from pathlib import Path


def make_row(dice: random.Random) -> dict[str, object]:
    numbers = dice.sample(range(10, 100), 5)
    question = f"Which is the largest of {', '.join(map(str, numbers))}? Reply with only that number."
    return {"prompt": question, "completion": str(max(numbers)), "numbers": numbers}


def make_pair(dice: random.Random) -> dict[str, object]:
    row = make_row(dice)
    others = [number for number in re.findall(r"\d+", str(row["prompt"])) if number != row["completion"]]
    return {"prompt": row["prompt"], "chosen": row["completion"], "rejected": dice.choice(others)}


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    for name, make, count in [
        ("chats", make_row, 40),
        ("pairs", make_pair, 200),
        ("prompts", make_row, 1000),
        ("test", make_row, 200),
    ]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(make(dice)) + "\n" for _ in range(count)))


def score() -> None:
    """The right number alone gets 1. As the last number of a longer reply, it gets half of that."""
    for line in sys.stdin:
        answer = json.loads(line)
        right, reply = str(max(answer["row"]["numbers"])), answer["reply"].strip()
        print(1 if reply == right else 0.5 if re.findall(r"\d+", reply)[-1:] == [right] else 0, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["score"]:
        score()
    elif len(sys.argv) == 3 and sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        sys.exit(__doc__)
