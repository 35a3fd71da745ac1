#!/usr/bin/env python3
"""Times LoRA's step of GRPO or DPO in Flashtape and in TRL, on a real model's shape with random weights.

    post_training.py grpo qwen3-0.6b FOLDER
    post_training.py dpo smollm2-135m FOLDER --rows 4 --prompt 64 --reply 64

Both programs train as a user would, on the same rows, and a step's time is the median after the first two.
TRL generates in its default way, without vLLM. It runs with gradient checkpointing off, which is faster than
its default. The model is saved in FOLDER, unless it is there.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from hf_peer import GPU, PROJECTIONS, make_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from versus import HERE, print_table

END = "<|endoftext|>"
# About half of all replies match, so that hardly any group is tied and could be skipped.
PATTERN = r"^\D*\d*[02468]\b"


def save_model(shape: str, folder: Path) -> None:
    """Its tokenizer has a token for each byte, and numbered words that fill the vocabulary."""
    model = make_model(shape, torch.bfloat16)
    size = model.config.vocab_size
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"\u0120w{i}" for i in range(size - 257)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END).save_pretrained(folder)
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = None, size - 1
    model.save_pretrained(folder)


def make_rows(args: argparse.Namespace) -> list[dict[str, str]]:
    dice = random.Random(0)
    lengths = {"prompt": args.prompt}
    if args.method == "dpo":
        lengths |= {"chosen": args.reply - 1, "rejected": args.reply - 1}  # Each also gets an end token.
    return [
        {name: "".join(dice.choices("abcdefgh", k=length)) for name, length in lengths.items()}
        for _ in range(args.rows * args.steps)
    ]


def step_seconds(ends: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(ends[1:]))


def time_flashtape(args: argparse.Namespace, work: Path) -> tuple[float, float]:
    """A step's seconds, and the peak of the tensors in bytes."""
    rows = [json.dumps(row) + "\n" for row in make_rows(args)]
    (work / "rows.jsonl").write_text("".join(rows))
    (work / "held-out.jsonl").write_text(rows[0])
    batch = min(args.rows, args.batch or (4 if args.method == "grpo" else 16))
    command = [args.program, "train", "--init", args.folder, "--lora", 16, "--out", work / "run"]
    command += ["--data", work / "rows.jsonl", "--val-data", work / "held-out.jsonl", "--log-every", 1]
    command += ["--batch", batch, "--accumulate", args.rows // batch, "--steps", args.steps + 1]
    if args.method == "grpo":
        command += ["--reward", f"regex:{PATTERN}", "--group", args.group, "--tokens", args.reply]
    subprocess.run([*map(str, command), "--eval-every", "0"], check=True, stdout=subprocess.DEVNULL)
    steps = [json.loads(line) for line in (work / "run" / "metrics.jsonl").read_text().splitlines()][1:-1]
    print(json.dumps(steps[-1]), flush=True)
    return step_seconds([step["time"] for step in steps]), steps[-1]["peak_bytes"]


class StepEnds(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def matches(completions: list[str], **_: Any) -> list[float]:
    return [float(re.search(PATTERN, text) is not None) for text in completions]


def time_trl(args: argparse.Namespace, work: Path) -> tuple[float, float]:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    sequences = args.rows * (args.group if args.method == "grpo" else 1)
    batch = min(sequences, args.peer_batch)
    settings = {
        "output_dir": work / "trl",
        "max_steps": args.peer_steps,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": sequences // batch,
        "gradient_checkpointing": False,
        "bf16": GPU,
        "use_cpu": not GPU,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    ends = StepEnds()
    common = {
        "model": AutoModelForCausalLM.from_pretrained(args.folder, dtype="bfloat16" if GPU else "float32"),
        "processing_class": PreTrainedTokenizerFast.from_pretrained(args.folder),
        "train_dataset": Dataset.from_list(make_rows(args)),
        "peft_config": LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS, task_type="CAUSAL_LM"),
        "callbacks": [ends],
    }
    if args.method == "grpo":
        config = trl.GRPOConfig(**settings, num_generations=args.group, max_completion_length=args.reply)
        trl.GRPOTrainer(**common, args=config, reward_funcs=matches).train()
    else:
        trl.DPOTrainer(**common, args=trl.DPOConfig(**settings, max_length=None)).train()
    return step_seconds(ends.times), torch.cuda.max_memory_allocated() if GPU else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=["grpo", "dpo"])
    parser.add_argument("shape", help="as in hf_peer.py")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=32, help="prompts or pairs in a step")
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--reply", type=int, default=256, help="tokens")
    parser.add_argument("--batch", type=int, help="rows in one of Flashtape's passes")
    parser.add_argument("--peer-batch", type=int, default=16, help="replies or pairs in one of TRL's passes")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--peer-steps", type=int, default=5, help="0 leaves TRL out")
    parser.add_argument("--program", default=HERE.parent / "build" / "flashtape")
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        save_model(args.shape, args.folder)

    with tempfile.TemporaryDirectory() as work:
        results = {"Flashtape": time_flashtape(args, Path(work))}
        if args.peer_steps:
            results["TRL"] = time_trl(args, Path(work))
    lines = [[name, f"{seconds:.3f}", f"{peak / 2**30:.1f}"] for name, (seconds, peak) in results.items()]
    print_table([["Program", "Seconds a step", "Peak of tensors, GiB"], *lines])


if __name__ == "__main__":
    main()
