"""Bulk generation against transformers, DPO against TRL, and GRPO's gradients against plain PyTorch."""

import json
import os
import random
import sys

import pytest
import torch
import transformers as hf
from compare import largest_difference, theirs
from families import save_random
from peft import PeftModel
from program import FIXED_TEXT, INSTRUCT, attempt, downloaded
from safetensors.torch import load_file
from test_lora import with_random_adapter
from tokenizer_kinds import save_tokenizer

WORDS = FIXED_TEXT.split()


def words(dice, least, most):
    first = dice.randrange(len(WORDS) - most)
    return " ".join(WORDS[first : first + dice.randint(least, most)])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(*arguments):
    result = attempt(*arguments, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def save_small(family, folder, **changes):
    tokenizer = save_tokenizer("qwen", folder, pad_token="<|endoftext|>")
    sizes = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 1024,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return save_random(family, folder, **sizes | changes), tokenizer


def test_200_greedy_replies_equal_transformers_in_any_order_and_memory(tmp_path):
    """FLASHTAPE_TEST_FULL takes the real model, for which transformers needs minutes."""
    dice = random.Random(0)
    prompts = [words(dice, 1, 40) for _ in range(200)]
    if os.environ.get("FLASHTAPE_TEST_FULL"):
        folder, limit = downloaded(INSTRUCT), "600MiB"
        model, tokenizer = theirs(folder), hf.AutoTokenizer.from_pretrained(folder)
        texts = [
            tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
            )
            for prompt in prompts
        ]
    else:
        folder, limit, texts = tmp_path / "model", "4MiB", prompts
        model, tokenizer = save_small("qwen3", folder)
    expected = {}
    by_length = sorted(range(200), key=lambda i: len(texts[i]))
    for first in range(0, 200, 20):
        some = by_length[first : first + 20]
        batch = tokenizer([texts[i] for i in some], return_tensors="pt", padding=True, padding_side="left")
        replies = model.generate(**batch, max_new_tokens=16, do_sample=False)[
            :, batch["input_ids"].shape[1] :
        ]
        for i, ids in zip(some, replies.tolist(), strict=True):
            expected[i] = ids[: (ids + [tokenizer.eos_token_id]).index(tokenizer.eos_token_id)]
    assert len({tuple(ids) for ids in expected.values()}) > 100

    order = list(range(200))
    for flags in ([], ["--batch", 7], ["--memory-limit", limit]):
        data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompts[i]} for i in order])
        rows = rows_of("generate", "--model", folder, "--data", data, "--tokens", 16, *flags)
        assert [row["ids"] for row in rows[:-1]] == [expected[i] for i in order]
        dice.shuffle(order)


def test_ten_dpo_losses_agree_with_trl_from_the_same_adapter(tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    model, tokenizer = save_small("qwen3", tmp_path / "base")
    adapted = with_random_adapter(
        theirs(tmp_path / "base"), 0.02, r=4, lora_alpha=8, target_modules="all-linear"
    )
    adapted.save_pretrained(tmp_path / "start")
    dice = random.Random(1)
    pairs = [
        {"prompt": words(dice, 3, 20) + "\n", "chosen": words(dice, 1, 9), "rejected": words(dice, 1, 9)}
        for _ in range(6)
    ]
    data = write_rows(tmp_path / "pairs.jsonl", pairs)
    # Each step has all pairs, since the two programs shuffle differently.
    recipe = (
        "--lora 4 --steps 10 --batch 3 --accumulate 2 --lr 2e-3 --schedule constant --warmup 0 --log-every 1"
    )
    flags = ["--init", tmp_path / "start", "--data", data, "--val-data", data, "--out", tmp_path / "run"]
    found = rows_of("train", *flags, *recipe.split())[1:]

    config = trl.DPOConfig(
        tmp_path / "trl",
        max_steps=10,
        per_device_train_batch_size=6,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    trainer = trl.DPOTrainer(
        PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True),
        args=config,
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    trainer.train()
    expected = trainer.state.log_history[:10]
    assert expected[-1]["loss"] < expected[0]["loss"] / 2
    for ours, of_trl in (("train_loss", "loss"), ("margin", "rewards/margins")):
        values = torch.tensor([row[ours] for row in found]), torch.tensor([row[of_trl] for row in expected])
        assert largest_difference(*values) < 1e-3


# It keeps what it is asked, and gives the replies to one of the prompts the same reward.
LOGGING_REWARD = """
import json, sys
with open(sys.argv[1], "w") as log:
    for line in sys.stdin:
        answer = json.loads(line)
        answer["reward"] = 2 if answer["row"]["is_tied"] else sum(answer["ids"]) % 5
        print(json.dumps(answer), file=log, flush=True)
        print(answer["reward"])
"""


# A sliding window that is shorter than the prompts keeps the replies from sharing them.
@pytest.mark.parametrize("family", ["qwen3", "qwen3 with biases and a window"], ids=["shared", "not shared"])
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_grpo_gradients_agree_with_plain_pytorch(family, lora, tmp_path):
    model, tokenizer = save_small(family, tmp_path / "base")
    # The end token is made likely, so that the replies differ in length.
    model.model.norm.weight.data[0] = 0.1
    model.model.embed_tokens.weight.data[:, 0] = 10
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] += 8
    model.save_pretrained(tmp_path / "base")
    model, start = theirs(tmp_path / "base"), ["--init", tmp_path / "base"]
    if lora:  # PEFT adapts the model in place.
        with_random_adapter(model, r=4, target_modules="all-linear").save_pretrained(tmp_path / "adapter")
        start = ["--init", tmp_path / "adapter", "--lora", 4]
    dice = random.Random(2)
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": words(dice, 8, 20), "is_tied": i == 3} for i in range(4)]
    )
    (tmp_path / "reward.py").write_text(LOGGING_REWARD)
    reward = f"command:{sys.executable} {tmp_path / 'reward.py'} {tmp_path / 'log.jsonl'}"
    recipe = "--steps 1 --batch 2 --accumulate 2 --group 5 --tokens 12 --clip 0 --beta1 0"
    flags = [*start, "--data", data, "--val-data", data, "--out", tmp_path / "run"]
    step = rows_of("train", *flags, "--reward", reward, *recipe.split())[1]

    answers = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()][-24:-4]
    rewards = torch.tensor([float(answer["reward"]) for answer in answers]).view(4, 5)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    replies = [answer["ids"] + [tokenizer.eos_token_id] * (answer["finish"] == "stop") for answer in answers]
    assert len({len(reply) for reply in replies}) > 2
    for answer, reply, advantage in zip(answers, replies, advantages.flatten(), strict=True):
        logits = model(torch.tensor([tokenizer(answer["row"]["prompt"])["input_ids"] + reply[:-1]])).logits
        chosen = logits[0, -len(reply) :].log_softmax(-1)[range(len(reply)), reply]
        ratio = (chosen - chosen.detach()).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        (-gain.sum() / sum(map(len, replies))).backward()

    # With a beta1 of 0, AdamW's first moment is the gradient.
    state = load_file(tmp_path / "run" / "model.safetensors")
    for i, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        for name, parts in {
            "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "attention_out": [attention.o_proj],
            "mlp_up": [mlp.gate_proj, mlp.up_proj],
            "mlp_down": [mlp.down_proj],
        }.items():
            for ours, of_peft in (
                {"lora_a": "lora_A", "lora_b": "lora_B"}.items() if lora else [("weight", "")]
            ):
                layers = [getattr(part, of_peft).default if lora else part for part in parts]
                expected = torch.cat([each.weight.grad for each in layers])
                found = state[f"optimizer/mean/block{i}.{name}.{ours}"]
                assert largest_difference(found, expected) < 1e-4 * expected.abs().max()
    norm = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).norm()
    assert step["gradient_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert (step["reward"], step["tied_groups"]) == pytest.approx((rewards.mean().item(), 0.25))
