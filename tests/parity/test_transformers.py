"""Loading, training, generating and exporting, against transformers."""

import json

import pytest
import torch
import transformers
from compare import adamw_losses, edit_json, largest_difference, ours, theirs
from program import MODELS, ROOT, attempt, downloaded, run
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = (ROOT / "docs" / "architecture.md").read_text()
PROMPT = "In 1815, the city of"
SMALL_GPT2 = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 40, "vocab_size": 300}
SMALL_LLAMA = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 300,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_gives_the_same_logits_tokens_and_losses(tmp_path, name):
    folder = downloaded(name)
    model, tokenizer = theirs(folder), AutoTokenizer.from_pretrained(folder)
    batches = torch.tensor(tokenizer.encode(TEXT)[: 10 * 2 * 25]).view(10, 2, 25)
    ids = batches[:4].reshape(2, 100)
    found = ours(folder, tmp_path, ids=ids, batches=batches)
    with torch.no_grad():
        assert largest_difference(found["logits"], model(ids).logits) < 1e-3

    prompt = tokenizer(PROMPT, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=50, do_sample=False)[0, -50:].tolist()
    sampled = run("sample", "--model", folder, "--prompt", PROMPT, "--tokens", 50, "--temperature", 0)
    assert sampled == {"ids": expected, "text": tokenizer.decode(expected)}

    run("export", "--model", folder, "--out", tmp_path / "exported")
    with torch.no_grad():
        assert largest_difference(found["logits"], theirs(tmp_path / "exported")(ids).logits) < 1e-3
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").encode(TEXT) == tokenizer.encode(TEXT)

    assert largest_difference(found["losses"], adamw_losses(model, batches)) < 1e-3


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(
            **SMALL_GPT2, activation_function="gelu", n_inner=40, tie_word_embeddings=False
        ),
        transformers.LlamaConfig(**SMALL_LLAMA, num_key_value_heads=2, head_dim=16, rope_theta=500.0),
        transformers.LlamaConfig(**SMALL_LLAMA, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    ],
    ids=["gpt2", "llama", "llama with biases"],
)
def test_a_random_model_in_bf16_shards_gives_the_same_logits(tmp_path, config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    assert (tmp_path / "model" / "model.safetensors.index.json").exists()
    ids = torch.randint(300, (2, 40))
    assert (
        largest_difference(
            ours(tmp_path / "model", tmp_path, ids=ids)["logits"], theirs(tmp_path / "model")(ids).logits
        )
        < 1e-4
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer char",
        "--tokenizer byte --bias --no-tied",
        "--tokenizer bpe --vocab 400 --form llama --kv-heads 2",
    ],
)
def test_transformers_loads_a_model_trained_from_scratch(tmp_path, flags):
    sizes = "--layers 2 --width 32 --context 32 --steps 30 --warmup 3 --lr 1e-2"
    run("train", "--data", ROOT / "docs", "--out", tmp_path / "run", *sizes.split(), *flags.split())
    run("export", "--model", tmp_path / "run", "--out", tmp_path / "exported")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "exported")
    ids = run("tokenize", "--tokenizer", tmp_path / "run", "--data", ROOT / "docs" / "architecture.md")["ids"]
    assert tokenizer.encode(TEXT) == ids and tokenizer.decode(ids) == TEXT
    ids = torch.tensor(ids[:64]).view(2, 32)
    assert (
        largest_difference(
            ours(tmp_path / "run", tmp_path, ids=ids)["logits"], theirs(tmp_path / "exported")(ids).logits
        )
        < 1e-4
    )


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (transformers.GPT2Config(**SMALL_GPT2), {"scale_attn_weights": False}, "scale_attn_weights"),
        (transformers.GPT2Config(**SMALL_GPT2), {"activation_function": "relu"}, "activation_function"),
        (transformers.GPT2Config(**SMALL_GPT2), {"n_layer": 1}, "no place for the tensor"),
        (transformers.GPT2Config(**SMALL_GPT2), {"n_embd": 512}, "its config needs over"),
        (transformers.LlamaConfig(**SMALL_LLAMA), {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        (transformers.LlamaConfig(**SMALL_LLAMA), {"model_type": "mixtral"}, "mixtral"),
        (transformers.Qwen2Config(**SMALL_LLAMA), {"hidden_act": "gelu"}, "hidden_act"),
        (transformers.MistralConfig(**SMALL_LLAMA), {"layer_types": ["full_attention"] * 2}, "layer_types"),
        (
            transformers.Gemma3TextConfig(**SMALL_LLAMA),
            {"use_bidirectional_attention": True},
            "bidirectional",
        ),
        (
            transformers.Gemma3TextConfig(**SMALL_LLAMA),
            {"layer_types": ["linear_attention"] * 2},
            "linear_attention",
        ),
    ],
)
def test_what_would_compute_something_else_is_refused(tmp_path, config, change, message):
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", change)
    result = attempt("sample", "--model", tmp_path)
    assert result.returncode == 1 and message in result.stderr


def saved_with_noise(config, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def check_same_logits(folder, scratch):
    ids = torch.randint(300, (2, 20))
    assert largest_difference(ours(folder, scratch, ids=ids)["logits"], theirs(folder)(ids).logits) < 1e-4


@pytest.mark.parametrize("head", ["different", "the same", "stored alone"])
@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(**SMALL_GPT2),
        transformers.LlamaConfig(**SMALL_LLAMA, tie_word_embeddings=True),
    ],
    ids=["gpt2", "llama"],
)
def test_a_stored_head_counts_as_in_transformers_though_the_config_says_tied(tmp_path, config, head):
    saved_with_noise(config, tmp_path / "model")
    path = tmp_path / "model" / "model.safetensors"
    weights = load_file(path)
    embedding = next(name for name in weights if "wte" in name or "embed_tokens" in name)
    weights["lm_head.weight"] = weights[embedding] + (head == "different") * torch.randn(300, 32)
    if head == "stored alone":
        del weights[embedding]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, path, {"format": "pt"})
    check_same_logits(tmp_path / "model", tmp_path)


@pytest.mark.parametrize(
    "without", [(), ("n_layer", "n_head", "n_embd", "n_positions")], ids=["beside", "alone"]
)
def test_a_gpt2_config_may_use_the_names_of_other_families(tmp_path, without):
    saved_with_noise(transformers.GPT2Config(**SMALL_GPT2), tmp_path / "model")
    names = {
        "num_attention_heads": 4,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "max_position_embeddings": 40,
    }
    edit_json(tmp_path / "model" / "config.json", names, without)
    check_same_logits(tmp_path / "model", tmp_path)


def test_a_gpt2_export_has_the_context_under_the_name_that_llama_cpp_reads(tmp_path):
    run("export", "--model", ROOT / "tests/release/files/gpt2", "--out", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["n_ctx"] == config["n_positions"] == 16


@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": True}], ids=["plain", "prefix space"])
def test_a_folder_with_only_vocab_json_and_merges_txt_has_a_tokenizer(tmp_path, settings):
    folder, text = tmp_path / "model", TEXT + "<|endoftext|> a<pad>b"
    run("export", "--model", ROOT / "tests/release/files/llama", "--out", folder)
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *bpe["merges"], ""]))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"} | settings))
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    assert len(run("sample", "--model", folder, "--tokens", 3)["ids"]) == 3
    run("export", "--model", folder, "--out", tmp_path / "exported")
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").encode(text) == expected

    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": 280}))
    (tmp_path / "text.txt").write_text(text)
    found = run("tokenize", "--tokenizer", folder, "--data", tmp_path / "text.txt")["ids"]
    assert 280 in found and found == AutoTokenizer.from_pretrained(folder).encode(text)

    edit_json(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    assert "Qwen2Tokenizer" in attempt("sample", "--model", folder).stderr
