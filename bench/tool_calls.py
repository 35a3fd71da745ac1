#!/usr/bin/env python3
"""Tunes a small model to call tools, and counts its right calls in `flashtape chat` and in transformers.

    tool_calls.py DIR [MODEL [FLAG...]]

It writes the chats, the run and the export into DIR. The held-out requests have places, people, words and
numbers that training never had. A call is right if its name and all of its arguments are.
"""

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROGRAM = Path(__file__).parents[1] / "build" / "flashtape"
TRAINING, HELD_OUT = 200, 100
CITIES = """Paris Lima Oslo Cairo Tokyo Quito Dublin Vienna Accra Hanoi Perth Denver Madrid Seoul
    Warsaw Lagos Boston Zagreb Manila Tunis Geneva Osaka Bergen Havana Nairobi Porto Riga Austin
    Naples Dakar Kyoto Leeds""".split()
PEOPLE = """Ada Ben Chloe Dmitri Elena Farid Grace Hugo Ines Jamal Kira Liam Maya Noah Olga Pablo
    Quinn Rosa Sam Tariq Uma Victor Wendy Xavier Yara Zoe Arun Bea Carlos Dana Emil Fiona""".split()
WORDS = """apple river window garden bread winter chair letter music bridge forest candle pocket
    mirror ladder island pencil thunder basket silver orange kitchen rabbit market bottle engine
    pillow desert button castle harbour violin""".split()
# Each tool's parameters, and ways to ask for it.
TOOLS = {
    "get_weather": (
        {"city": "string"},
        ["What is the weather in {city}?", "Is it raining in {city}?", "How warm is {city} today?"],
    ),
    "multiply": (
        {"a": "integer", "b": "integer"},
        ["What is {a} times {b}?", "Multiply {a} by {b}.", "I need the product of {a} and {b}."],
    ),
    "set_timer": (
        {"minutes": "integer"},
        [
            "Set a timer for {minutes} minutes.",
            "Wake me in {minutes} minutes.",
            "Count down {minutes} minutes.",
        ],
    ),
    "call_person": (
        {"name": "string"},
        ["Call {name}.", "Please phone {name} for me.", "I want to talk to {name}."],
    ),
    "translate": (
        {"word": "string", "language": "string"},
        [
            "How do you say {word} in {language}?",
            "Translate {word} into {language}.",
            "What is the {language} for {word}?",
        ],
    ),
}
Json = dict[str, Any]


def described(name: str) -> Json:
    properties = {key: {"type": kind} for key, kind in TOOLS[name][0].items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def make_chat(dice: random.Random, held_out: bool) -> Json:
    def one_of(values: list[Any]) -> Any:
        return dice.choice([value for i, value in enumerate(values) if (i % 4 == 0) == held_out])

    numbers = list(range(2, 200))
    values = {"city": one_of(CITIES), "name": one_of(PEOPLE), "word": one_of(WORDS)}
    values |= {key: one_of(numbers) for key in ("a", "b", "minutes")}
    values["language"] = dice.choice(["French", "German", "Spanish", "Italian"])
    offered = dice.sample(sorted(TOOLS), 2)
    name = dice.choice(offered)
    parameters, requests = TOOLS[name]
    call = {"name": name, "arguments": {key: values[key] for key in parameters}}
    messages = [
        {"role": "user", "content": dice.choice(requests).format(**values)},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
    ]
    return {"messages": messages, "tools": [described(tool) for tool in offered]}


def is_right(reply: str, chat: Json) -> bool:
    found = re.fullmatch(r"<tool_call>(.*)</tool_call>", reply, re.DOTALL)
    try:
        return found is not None and json.loads(found[1]) == chat["messages"][1]["tool_calls"][0]["function"]
    except json.JSONDecodeError:
        return False


def flashtape(*arguments: object) -> str:
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def our_reply(folder: Path, chat: Json) -> str:
    (folder / "tools.json").write_text(json.dumps(chat["tools"]))
    flags = ["--tools", folder / "tools.json", "--prompt", chat["messages"][0]["content"], "--tokens", 60]
    return str(json.loads(flashtape("chat", "--model", folder / "run", "--json", *flags))["text"])


def their_replies(folder: Path, chats: list[Json]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [
        tokenizer.apply_chat_template(
            chat["messages"][:1], tools=chat["tools"], add_generation_prompt=True, tokenize=False
        )
        for chat in chats
    ]
    batch = tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt")
    ids = model.generate(**batch, max_new_tokens=60, do_sample=False)[:, batch["input_ids"].shape[1] :]
    return list(tokenizer.batch_decode(ids, skip_special_tokens=True))


def main(folder: Path, model: str = "HuggingFaceTB/SmolLM2-135M", *flags: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    data = folder / "calls.jsonl"
    data.write_text("".join(json.dumps(make_chat(dice, False)) + "\n" for _ in range(TRAINING)))
    start = time.perf_counter()
    recipe = ["--chat-format", "chatml-tools", "--lora", 16, "--overwrite", *flags]
    print(flashtape("train", "--init", model, "--data", data, "--out", folder / "run", *recipe))
    print(f"Training took {time.perf_counter() - start:.0f} s")
    flashtape("export", "--model", folder / "run", "--out", folder / "export", "--overwrite")
    chats = [make_chat(dice, True) for _ in range(HELD_OUT)]
    replies = {
        "chat": [our_reply(folder, chat) for chat in chats],
        "transformers": their_replies(folder / "export", chats),
    }
    for program, texts in replies.items():
        print(f"{program}: {sum(map(is_right, texts, chats))} of {HELD_OUT} calls are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
