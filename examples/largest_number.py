#!/usr/bin/env python3
"""A small task with one right answer, for docs/preferences.md: name the largest of some numbers.

largest_number.py write FOLDER          writes a few chats to learn from, and prompts to train and to test on
largest_number.py pair PROMPTS REPLIES  prints a pair for each prompt that got a wrong reply from `generate`
largest_number.py score                 is a reward program
"""

import json
import random
import re
import sys
from pathlib import Path


def make_row(dice: random.Random) -> dict[str, object]:
    numbers = dice.sample(range(1, 200), 6)
    question = f"Which is the largest of {', '.join(map(str, numbers))}? Reply with only that number."
    return {"prompt": question, "completion": str(max(numbers))}


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    for name, count in {"chats": 10, "more": 200, "prompts": 1000, "test": 200}.items():
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(make_row(dice)) + "\n" for _ in range(count))
        )


def pair(prompts: Path, replies: Path) -> None:
    rows = [json.loads(line) for line in prompts.read_text().splitlines()]
    wrong = {}
    for reply in map(json.loads, replies.read_text().splitlines()):
        if reply["text"].strip() not in ("", rows[reply["row"] - 1]["completion"]):
            wrong[reply["row"] - 1] = reply["text"]
    for number, text in wrong.items():
        print(
            json.dumps(
                {"prompt": rows[number]["prompt"], "chosen": rows[number]["completion"], "rejected": text}
            )
        )


def score() -> None:
    """The right number alone gets 1. As the last number of a longer reply, it gets half of that."""
    for line in sys.stdin:
        answer = json.loads(line)
        right, reply = answer["reference"], answer["reply"].strip()
        print(1 if reply == right else 0.5 if re.findall(r"\d+", reply)[-1:] == [right] else 0, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["score"]:
        score()
    elif len(sys.argv) == 3 and sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    elif len(sys.argv) == 4 and sys.argv[1] == "pair":
        pair(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        sys.exit(__doc__)
