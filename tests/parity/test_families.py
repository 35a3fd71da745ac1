"""Each family of models, against transformers: loading, training, generating and exporting."""

import json

import pytest
import torch
from compare import adamw_losses, edit_json, largest_difference, ours, theirs
from families import FAMILIES, FULL, LINEAR_ROPE, LLAMA3_ROPE, SIZES, save_random
from program import ROOT, attempt, run


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_same_logits_tokens_and_losses(tmp_path, family):
    model = save_random(family, tmp_path / "model")
    batches = torch.randint(SIZES["vocab_size"], (10, 2, 41))
    ids, prompt = batches[0], batches[1, 0, :10]
    found = ours(tmp_path / "model", tmp_path, ids=ids, prompt=prompt, batches=batches)
    run("export", "--model", tmp_path / "model", "--out", tmp_path / "exported")
    with torch.no_grad():
        assert largest_difference(found["logits"], model(ids).logits) < 1e-4
        assert largest_difference(model(ids).logits, theirs(tmp_path / "exported")(ids).logits) < 1e-4
    greedy = model.generate(prompt[None], max_new_tokens=30, do_sample=False)
    assert found["greedy"].tolist() == greedy[0, 10:].tolist()
    assert largest_difference(found["losses"], adamw_losses(model, batches)) < 1e-3


@pytest.mark.parametrize(
    ("family", "older_keys"),
    [
        (
            "llama3",
            {
                "rope_theta": 500.0,
                "rope_scaling": {k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"},
            },
        ),
        ("llama2", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2 with a window", {"rope_theta": 70.0, "rope_scaling": None}),
        ("gemma3", {"rope_theta": 300.0, "rope_local_base_freq": 20.0, "sliding_window_pattern": 2}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_a_config_of_transformers_4_is_read_and_written(tmp_path, family, older_keys):
    save_random(family, tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", older_keys, without=("rope_parameters", "layer_types"))
    ids = torch.randint(SIZES["vocab_size"], (2, 40))
    expected = theirs(tmp_path / "model")(ids).logits
    assert largest_difference(ours(tmp_path / "model", tmp_path, ids=ids)["logits"], expected) < 1e-4
    run("export", "--model", tmp_path / "model", "--out", tmp_path / "exported")
    edit_json(tmp_path / "exported" / "config.json", {}, without=("rope_parameters",))
    assert largest_difference(theirs(tmp_path / "exported")(ids).logits, expected) < 1e-4


def test_scaled_rope_in_sliding_layers_is_refused(tmp_path):
    save_random("gemma3", tmp_path, rope_parameters={FULL: LINEAR_ROPE, "sliding_attention": LINEAR_ROPE})
    assert (
        "scaled RoPE is not supported in sliding_attention" in attempt("sample", "--model", tmp_path).stderr
    )


def test_a_rope_model_trains_at_a_longer_context_than_it_came_with(tmp_path):
    save_random("llama3", tmp_path / "model")
    data = ["--data", ROOT / "README.md", "--tokenizer", "byte", "--steps", 2]
    run("train", "--init", tmp_path / "model", "--context", 100, "--out", tmp_path / "run", *data)
    run("export", "--model", tmp_path / "run", "--out", tmp_path / "exported")
    assert config_of(tmp_path / "exported")["max_position_embeddings"] == 100
    ids = torch.randint(256, (1, 100))
    found = ours(tmp_path / "run", tmp_path, ids=ids)["logits"]
    assert largest_difference(found, theirs(tmp_path / "exported")(ids).logits) < 1e-4


@pytest.mark.parametrize("depth", [2, 3])  # The head is tied from depth 3 on.
def test_the_modern_preset_exports_as_qwen3(tmp_path, depth):
    run(
        "train",
        "--preset",
        "modern",
        "--depth",
        depth,
        "--steps",
        10,
        "--data",
        ROOT / "docs",
        "--out",
        tmp_path / "run",
    )
    assert run("export", "--model", tmp_path / "run", "--out", tmp_path / "exported")["model_type"] == "qwen3"
    ids = torch.randint(256, (2, 60))
    found = ours(tmp_path / "run", tmp_path, ids=ids)["logits"]
    assert largest_difference(found, theirs(tmp_path / "exported")(ids).logits) < 1e-4


def test_a_model_that_no_family_holds_is_refused_with_the_reason(tmp_path):
    flags = ["--form", "llama", "--activation", "relu_squared", "--steps", 1]
    run("train", "--data", ROOT / "README.md", "--out", tmp_path / "run", *flags)
    result = attempt("export", "--model", tmp_path / "run", "--out", tmp_path / "exported")
    assert 'nearest is llama; its activation is "relu_squared", not "swiglu"' in result.stderr
    assert not (tmp_path / "exported").exists()
