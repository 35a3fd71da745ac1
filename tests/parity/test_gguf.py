"""Our GGUF files, as llama.cpp runs them. Its programs must be on the PATH."""

import contextlib
import http.client
import json
import math
import re
import shutil
import socket
import subprocess
import time

import pytest
import torch
from compare import edit_json, ours
from families import FAMILIES, save_random
from program import FIXED_TEXT, INSTRUCT, attempt, data_file, downloaded, run
from tokenizer_kinds import save_tokenizer

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
TEXT = FIXED_TEXT[:6000].strip()
PROMPT = "the loss of a tape"
EXACT = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]


@contextlib.contextmanager
def llama_cpp(file, *flags):
    """Gives a function that posts to a server of the model, on a socket beside its file."""
    address = str(file.with_suffix(".sock"))
    command = [
        "llama-server",
        "-m",
        file,
        "--host",
        address,
        "--parallel",
        "1",
        "--no-warmup",
        "--offline",
        *EXACT,
        *flags,
    ]

    file.with_suffix(".sock").unlink(missing_ok=True)

    def post(path, **request):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        with contextlib.closing(connection):
            connection.sock.connect(address)
            connection.request("POST", path, json.dumps(request))
            return json.loads(connection.getresponse().read())

    with (
        file.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                assert time.monotonic() < deadline, "llama.cpp does not answer"
                assert server.poll() is None, file.with_suffix(".log").read_text(errors="replace")[-2000:]
                with contextlib.suppress(OSError):
                    if "tokens" in post("/tokenize", content=""):
                        break
                time.sleep(0.02)
            yield post
        finally:
            server.kill()


def exported(model, scratch, weights="f32"):
    file = scratch / f"{weights}.gguf"
    run("export", "--model", model, "--format", "gguf", "--weights", weights, "--out", file)
    return file


def our_ids(model, scratch, text):
    (scratch / "text.txt").write_text(text)
    return run("tokenize", "--tokenizer", model, "--data", scratch / "text.txt")["ids"]


def check_ids_and_text(model, scratch, tokens=20):
    sampled = run("sample", "--model", model, "--prompt", PROMPT, "--tokens", tokens, "--temperature", 0)
    with llama_cpp(exported(model, scratch)) as post:
        assert post("/tokenize", content=TEXT, add_special=True)["tokens"] == our_ids(model, scratch, TEXT)
        found = post("/completion", prompt=PROMPT, n_predict=tokens, temperature=0, return_tokens=True)
    assert (found["tokens"], found["content"]) == (sampled["ids"], sampled["text"])


def save_model_that_writes_words(family, folder):
    """A random model writes bytes that are no text, so this one's head favours words."""
    model = save_random(family, folder)
    tokenizer = save_tokenizer(FAMILIES[family][2], folder)
    is_word = [i < len(tokenizer) and re.fullmatch(r" ?[a-z]{2,}", tokenizer.decode([i])) for i in range(704)]
    model.lm_head.weight.data[[not word for word in is_word]] *= 0.3
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    "family",
    [
        "llama2",
        "llama2 with attention biases",
        "llama2 with mlp biases",
        "llama3",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma3",
    ],
)
def test_llama_cpp_gives_a_familys_ids_and_greedy_text(tmp_path, family):
    save_model_that_writes_words(family, tmp_path / "model")
    check_ids_and_text(tmp_path / "model", tmp_path)


def check_probabilities(model, scratch, weights, tolerance):
    """Greedy text alone would hide a small error, as from a wrong RoPE base."""
    ids = our_ids(model, scratch, TEXT)[:50]
    expected = ours(model, scratch, ids=torch.tensor([ids]))["logits"][0, -1].log_softmax(0)
    with llama_cpp(exported(model, scratch, weights)) as post:
        found = post("/completion", prompt=ids, n_predict=1, temperature=0, n_probs=10)
    likeliest = found["completion_probabilities"][0]["top_logprobs"]
    assert len(likeliest) == 10
    assert max(abs(token["logprob"] - expected[token["id"]]) for token in likeliest) < tolerance


@pytest.mark.parametrize(
    ("family", "weights", "tolerance"),
    [
        ("llama3", "f32", 1e-4),
        ("llama2 with mlp biases", "f32", 1e-4),
        ("gemma3", "f32", 2e-3),  # llama.cpp looks GELU up in a table of f16
        ("gemma3 with every option", "f32", 2e-3),
        ("qwen3", "f16", 0.01),
        ("qwen3", "bf16", 0.08),
    ],
)
def test_llama_cpp_gives_the_same_probabilities(tmp_path, family, weights, tolerance):
    save_model_that_writes_words(family, tmp_path / "model")
    if family.startswith("gemma"):
        save_random(family, tmp_path / "model", attention_bias=False)
    check_probabilities(tmp_path / "model", tmp_path, weights, tolerance)


@pytest.mark.parametrize(
    "flags",
    [
        "--preset modern --depth 2 --batch 4 --context 64",
        "--preset gpt2 --tokenizer bpe --vocab 500 --layers 2 --width 64 --heads 2 "
        "--context 64 --batch 4 --warmup 5 --lr 3e-3",
        "--tokenizer char --layers 2 --warmup 5",
        "--tokenizer byte --layers 2 --warmup 5",
    ],
)
def test_llama_cpp_runs_a_model_trained_from_scratch(tmp_path, flags):
    (tmp_path / "a.txt").write_text(FIXED_TEXT + "llama.cpp writes a space as \u2581")
    run("train", "--data", tmp_path / "a.txt", "--steps", 60, "--out", tmp_path / "run", *flags.split())
    check_ids_and_text(tmp_path / "run", tmp_path)


def test_llama_cpp_chats_with_a_real_model_and_ends_its_turn(tmp_path):
    check_ids_and_text(downloaded(INSTRUCT), tmp_path)
    question = "What is the capital of France?"
    with llama_cpp(tmp_path / "f32.gguf", "--ctx-size", "256") as post:
        found = post("/v1/chat/completions", messages=[{"role": "user", "content": question}], temperature=0)
    assert (
        found["choices"][0]["message"]["content"]
        == run("chat", "--model", INSTRUCT, "--prompt", question)["text"]
    )
    assert found["choices"][0]["finish_reason"] == "stop"


def test_q8_0_keeps_a_real_models_perplexity(tmp_path):
    def perplexity(weights):
        command = [
            "llama-perplexity",
            "-m",
            exported(downloaded(INSTRUCT), tmp_path, weights),
            "-c",
            "256",
            "--chunks",
            "4",
        ]
        result = subprocess.run(
            [*command, "-f", data_file("tinyshakespeare.txt")], capture_output=True, text=True, check=True
        )
        return float(re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])

    assert math.isclose(perplexity("q8_0"), perplexity("f32"), rel_tol=0.02)


def test_what_llama_cpp_lacks_is_refused_or_noted(tmp_path):
    def export(family, **changes):
        save_random(family, tmp_path / family, **changes)
        save_tokenizer(FAMILIES[family][2], tmp_path / family)
        flags = ["--format", "gguf", "--weights", "q8_0", "--out", tmp_path / "a.gguf", "--overwrite"]
        return attempt("export", "--model", tmp_path / family, *flags)

    assert "qwen3 has no biases in attention" in export("qwen3 with biases and a window").stderr
    irregular = ["sliding_attention", "full_attention", "full_attention"]
    assert (
        "gemma3 has no order of layers" in export("gemma3", num_hidden_layers=3, layer_types=irregular).stderr
    )
    assert not (tmp_path / "a.gguf").exists()
    result = export("mistral with a window", intermediate_size=40)
    assert "context is the window's 7 tokens" in result.stderr and "3 matrices are in f16" in result.stderr
    with llama_cpp(tmp_path / "a.gguf") as post:
        assert post("/completion", prompt=[1, 300], n_predict=1, temperature=0)["tokens_predicted"] == 1

    def refusal_of_tokenizer(**changes):
        export("llama2")
        file = tmp_path / "llama2" / "tokenizer.json"
        edit_json(file, {"model": json.loads(file.read_text())["model"] | changes})
        return attempt(
            "export", "--model", file.parent, "--format", "gguf", "--out", tmp_path / "b.gguf"
        ).stderr

    assert "would cut some words into other tokens" in refusal_of_tokenizer(merges=[])
    assert "would abort on any character" in refusal_of_tokenizer(byte_fallback=False, unk_token=None)

    export("qwen2")
    edit_json(
        tmp_path / "qwen2" / "tokenizer.json",
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
    )
    result = attempt(
        "export", "--model", tmp_path / "qwen2", "--format", "gguf", "--out", tmp_path / "b.gguf"
    )
    assert "cannot cut text into words as this tokenizer does" in result.stderr
