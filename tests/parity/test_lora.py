"""Fine-tuning on chats, and adapters in both directions, against transformers and PEFT."""

import json
import shutil

import pytest
import torch
import transformers as hf
from compare import edit_json, largest_difference, ours, theirs
from families import save_random
from peft import LoraConfig, PeftModel, get_peft_model
from program import INSTRUCT, attempt, downloaded, run
from safetensors.torch import load_file
from test_gguf import exported, llama_cpp
from tokenizer_kinds import save_tokenizer


def chat(*contents):
    roles = ["system", "user", "assistant", "user", "assistant"]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


CHATS = [
    chat("Be brief.", "What is a tape?", "A list of ops."),
    chat("Count.", "1?", "2.", "Then?", "3 and 4."),
]
# ChatML, with the tag by which transformers finds the tokens of replies.
MARKED_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def with_random_adapter(model, deviation=0.1, **options):
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or "lora_A" not in name and parameter.requires_grad:
            parameter.data += deviation * torch.randn_like(parameter)
    return adapted.eval()


def save_base(form, folder):
    if form != "gpt2":
        return save_random(form, folder)
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 64, "n_positions": 64, "vocab_size": 704}
    hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, initializer_range=0.1)).save_pretrained(folder)


def test_the_real_model_gets_the_same_ids_mask_and_losses(tmp_path):
    base = downloaded(INSTRUCT)
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    marked = [
        tokenizer.apply_chat_template(
            messages, chat_template=MARKED_CHATML, return_assistant_tokens_mask=True
        )
        for messages in CHATS
    ]
    rows = attempt("tokenize", "--tokenizer", base, "--data", write_chats(tmp_path / "a.jsonl", CHATS)).stdout
    found = {key: [json.loads(row)[key] for row in rows.splitlines()] for key in ("ids", "scored")}
    assert found["ids"] == [tokenizer.apply_chat_template(messages)["input_ids"] for messages in CHATS]
    assert found["ids"] == [each["input_ids"] for each in marked]
    assert found["scored"] == [each["assistant_masks"] for each in marked]

    model = with_random_adapter(theirs(base), 0.01, r=16, lora_alpha=32, target_modules="all-linear")
    model.save_pretrained(tmp_path / "start")
    data = write_chats(tmp_path / "chats.jsonl", CHATS)
    recipe = (
        "--lora 16 --steps 10 --batch 1 --context 96 --lr 2e-4 --schedule constant --warmup 0 --log-every 1"
    )
    flags = ["--init", tmp_path / "start", "--data", data, "--val-data", data, "--out", tmp_path / "run"]
    assert attempt("train", *flags, *recipe.split()).returncode == 0
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]

    # Both chats share our one row. Here they are padded apart.
    batch = tokenizer.pad([{"input_ids": each["input_ids"]} for each in marked], return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, each in zip(labels, marked, strict=True):
        places = torch.tensor(each["assistant_masks"]).nonzero()[:, 0]
        row[places] = torch.tensor(each["input_ids"])[places]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, 2e-4, betas=(0.9, 0.95), weight_decay=0), []
    for _ in range(10):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert (
        largest_difference(torch.tensor([row["train_loss"] for row in rows[1:]]), torch.tensor(losses)) < 1e-3
    )

    result = attempt("eval", "--model", tmp_path / "run", "--data", data, "--each")
    each = [json.loads(line) for line in result.stdout.splitlines()]
    one_at_a_time = -sum(row["log_probability"] for row in each) / sum(row["tokens"] for row in each)
    assert abs(one_at_a_time - rows[-1]["val_loss"]) < 1e-5

    run("export", "--model", tmp_path / "run", "--format", "peft", "--out", tmp_path / "ours")
    ids = batch["input_ids"][1:]
    # In f64: this model's logits reach 40, and rounding in f32 alone moves them by over 1e-4.
    with torch.no_grad():
        for name in ("start", "ours"):
            model.load_adapter(tmp_path / name, name)
            model.set_adapter(name)
            expected = model.double()(ids).logits
            assert (
                largest_difference(ours(tmp_path / name, tmp_path, "f64", ids=ids)["logits"], expected) < 1e-4
            )


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True}),
        ("qwen3", {"target_modules": "all-linear", "lora_alpha": 6}),
        ("qwen3", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}),
        ("qwen3", {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]}),
        ("qwen3", {"trainable_token_indices": {"embed_tokens": [3, 9], "lm_head": [3, 9]}}),
        ("qwen2", {"trainable_token_indices": [3, 9]}),
        ("qwen3", {"trainable_token_indices": [3, 9]}),
        ("qwen3", {"trainable_token_indices": {"lm_head": [9, 2]}}),
        ("qwen3", {"trainable_token_indices": {"embed_tokens": [3, 9], "lm_head": [9, 2]}}),
    ],
)
def test_adapters_go_both_ways(tmp_path, form, options):
    save_base(form, tmp_path / "base")
    model = with_random_adapter(theirs(tmp_path / "base"), r=4, **options)
    model.save_pretrained(tmp_path / "peft")
    ids = torch.randint(12, (2, 40))
    expected = model(ids).logits
    assert largest_difference(theirs(tmp_path / "base")(ids).logits, expected) > 0.01
    assert largest_difference(ours(tmp_path / "peft", tmp_path, ids=ids)["logits"], expected) < 1e-4

    (tmp_path / "text.txt").write_text("the tape holds ops " * 100)
    data = [
        "--data",
        tmp_path / "text.txt",
        "--tokenizer",
        "byte",
        "--context",
        32,
        "--steps",
        3,
        "--warmup",
        0,
    ]
    run("train", "--init", tmp_path / "peft", "--lora", 4, *data, "--out", tmp_path / "run")
    found = ours(tmp_path / "run", tmp_path, ids=ids)["logits"]
    assert largest_difference(found, expected) > 0.001
    for kind in ("peft", "hf"):
        run("export", "--model", tmp_path / "run", "--format", kind, "--out", tmp_path / f"our {kind}")
    loaded = PeftModel.from_pretrained(theirs(tmp_path / "base"), tmp_path / "our peft")
    assert largest_difference(found, loaded(ids).logits) < 1e-4
    assert largest_difference(found, theirs(tmp_path / "our hf")(ids).logits) < 1e-4
    if "layers_to_transform" in options:
        weights = load_file(tmp_path / "our peft" / "adapter_model.safetensors")
        assert all(bool(tensor.any()) == (".1." in name) for name, tensor in weights.items())


@pytest.mark.parametrize(
    ("form", "vocab", "options"),
    [
        ("qwen3", 705, {}),
        ("qwen2", 705, {}),
        ("gpt2", 705, {"fan_in_fan_out": True}),
        ("qwen3", 690, {}),
        ("qwen3", 705, {"trainable_token_indices": [3, 704]}),
        ("qwen3", 704, {"modules_to_save": ["lm_head", "norm"]}),
        ("qwen2", 705, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", 704, {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", 704, {"modules_to_save": ["lm_head"]}),
        ("qwen2", 704, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", 704, {"modules_to_save": ["input_layernorm", "down_proj"]}),
    ],
)
def test_an_adapter_with_whole_tensors_gives_pefts_logits(tmp_path, form, vocab, options):
    """The vocabulary is resized as for a new pad token, or to fit a smaller tokenizer."""
    save_base(form, tmp_path / "base")
    base = theirs(tmp_path / "base")
    base.resize_token_embeddings(vocab, mean_resizing=False)
    model = with_random_adapter(base, r=4, **options)
    model.save_pretrained(tmp_path / "peft")
    ids = torch.tensor([[3, vocab - 1, 9, 5, 3]])
    assert largest_difference(ours(tmp_path / "peft", tmp_path, ids=ids)["logits"], model(ids).logits) < 1e-4
    assert "can only be merged" in attempt("plan", "--init", tmp_path / "peft", "--lora", 4).stderr


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(tmp_path, change):
    save_base("qwen3", tmp_path / "base")
    with_random_adapter(theirs(tmp_path / "base")).save_pretrained(tmp_path / "peft")
    edit_json(tmp_path / "peft" / "adapter_config.json", change)
    result = attempt("export", "--model", tmp_path / "peft", "--out", tmp_path / "merged")
    assert result.returncode == 1 and f"its {next(iter(change))} is" in result.stderr


@pytest.fixture(scope="module")
def given_a_format(tmp_path_factory):
    """A base model with neither ChatML's tokens nor spare rows for them, after LoRA on one chat."""
    folder = tmp_path_factory.mktemp("format")
    size = len(save_tokenizer("llama3", folder / "base"))
    save_random("qwen3", folder / "base", vocab_size=size)
    data = write_chats(folder / "chats.jsonl", CHATS[:1] * 2)
    recipe = "--lora 8 --chat-format chatml --steps 80 --lr 1e-2".split()
    run("train", "--init", folder / "base", "--data", data, *recipe, "--out", folder / "run")
    return folder


def test_a_model_that_was_given_a_format_replies_and_ends_its_turn(given_a_format):
    folder = given_a_format
    system, question, answer = (message["content"] for message in CHATS[0])
    assert run("chat", "--model", folder / "run", "--system", system, "--prompt", question)["text"] == answer
    for kind in ("peft", "hf"):
        run("export", "--model", folder / "run", "--format", kind, "--out", folder / kind)
    tokenizer, merged, base = (
        hf.AutoTokenizer.from_pretrained(folder / "hf"),
        theirs(folder / "hf"),
        theirs(folder / "base"),
    )
    prompt = tokenizer.apply_chat_template(CHATS[0][:2], add_generation_prompt=True, return_tensors="pt")
    reply = merged.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == answer + "<|im_end|>"
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = PeftModel.from_pretrained(base, folder / "peft")
    assert largest_difference(adapted(**prompt).logits, merged(**prompt).logits) < 1e-4


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
def test_it_does_so_in_llama_cpp_too(given_a_format):
    with llama_cpp(exported(given_a_format / "run", given_a_format)) as post:
        prompt = post("/apply-template", messages=CHATS[0][:2])["prompt"]
        ids = post("/tokenize", content=prompt, add_special=True, parse_special=True)["tokens"]
        choice = post("/v1/chat/completions", messages=CHATS[0][:2], temperature=0, max_tokens=20)["choices"][
            0
        ]
    trained_on = run(
        "tokenize", "--tokenizer", given_a_format / "run", "--data", given_a_format / "chats.jsonl"
    )
    assert ids == trained_on["ids"][: trained_on["scored"].index(1)]
    assert (choice["message"]["content"], choice["finish_reason"]) == (CHATS[0][2]["content"], "stop")
