"""The program against NumPy and the safetensors package, which share no code with it."""

import json

import numpy as np
import pytest
from program import ROOT, run
from safetensors import safe_open
from safetensors.numpy import load_file, save_file


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def causal_attention(q, k, v):
    """Each is [T, H, D]."""
    scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])
    return np.einsum("hij,jhd->ihd", np.exp(log_softmax(np.where(np.tri(len(q)), scores, -np.inf))), v)


def gpt_logits(weights, config, ids):
    def affine(name, y):
        return y + weights.get(name + ".bias", 0)

    def linear(name, x):
        return affine(name, x @ weights[name + ".weight"].T)

    def norm(name, x):
        z = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return affine(name, z * weights[name + ".weight"])

    x = weights["tokens.weight"][ids].astype(np.float64) + weights["positions.weight"][: len(ids)]
    for block in (f"block{i}." for i in range(config["layers"])):
        qkv = linear(block + "qkv", norm(block + "attention_norm", x)).reshape(len(x), 3, config["heads"], -1)
        x = x + linear(block + "attention_out", causal_attention(*qkv.swapaxes(0, 1)).reshape(x.shape))
        h = linear(block + "mlp_up", norm(block + "mlp_norm", x))
        x = x + linear(block + "mlp_down", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
    return norm("final_norm", x) @ weights["tokens.weight"].T


@pytest.mark.parametrize("preset", ["tiny", "gpt2"])
def test_a_saved_model_gives_the_same_loss_in_numpy(tmp_path, preset):
    sizes = ["--layers", 2, "--heads", 2, "--width", 32, "--context", 48, "--batch", 8]
    recipe = ["--steps", 50, "--warmup", 5, "--lr", 1e-2, "--tokenizer", "byte"]
    run("train", "--data", ROOT / "README.md", "--out", tmp_path, "--preset", preset, *sizes, *recipe)
    ids = np.frombuffer(b"The tape is a vector of nodes, walked backwards.", np.uint8)
    (tmp_path / "text").write_bytes(ids.tobytes())
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        config = json.loads(file.metadata()["flashtape.config"])
    logits = gpt_logits(load_file(tmp_path / "model.safetensors"), config, ids[:-1])
    expected = -log_softmax(logits)[np.arange(len(logits)), ids[1:]].mean()
    found = run("eval", "--model", tmp_path, "--data", tmp_path / "text")
    assert found == {
        "loss": pytest.approx(expected, abs=1e-5),
        "tokens": len(logits),
        "perplexity": pytest.approx(np.exp(expected), rel=1e-5),
        "bits_per_byte": pytest.approx(expected / np.log(2), abs=2e-5),  # each of these tokens is one byte
    }


@pytest.mark.parametrize("backend", ["fused", "unfused"])
def test_attend_reads_and_writes_the_safetensors_package_s_files(tmp_path, backend):
    q, k, v = np.random.default_rng(0).standard_normal((3, 70, 3, 20), np.float32)
    offsets = np.array([0, 70], np.int64)
    save_file({"q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}, tmp_path / "in")
    run("attend", tmp_path / "in", tmp_path / "out", "--causal", "--attention", backend)
    np.testing.assert_allclose(load_file(tmp_path / "out")["o"], causal_attention(q, k, v), atol=1e-5)
