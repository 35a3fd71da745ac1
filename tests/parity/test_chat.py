"""Chat formats against the families' real templates, and conversations against transformers'."""

import importlib.util
import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from compare import edit_json, theirs
from families import save_random
from program import INSTRUCT, PROGRAM, ROOT, attempt, downloaded, run
from tokenizer_kinds import save_tokenizer
from transformers import AutoTokenizer

TRL = importlib.util.find_spec("trl")
pytestmark = pytest.mark.skipif(
    TRL is None, reason="the trl package, which has the templates, is not installed"
)
TEMPLATES = TRL and Path(TRL.origin).parent / "chat_templates"
# trl does not have Zephyr's template, so this one is written from the format's description.
ZEPHYR = """{% for m in messages %}
{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[m.role] }}
{{ m.content + eos_token }}
{% endfor %}{% if add_generation_prompt %}<|assistant|>
{% endif %}"""
KIND_OF_FORMAT = {
    "chatml": "qwen",
    "qwen3": "qwen",
    "llama3": "llama3",
    "llama3.1": "llama3",
    "llama3.2": "llama3",
    "gemma": "gemma",
    "zephyr": "llama2",
    "mistral": "mistral",
    "mistral-unspaced": "mistral",
}
FORMAT_OF_TEMPLATE = {
    "smollm2": "chatml",
    "qwen2": "chatml",
    "qwen2_5": "chatml",
    "qwen3": "qwen3",
    "qwen3_v2": "qwen3",
    "llama3": "llama3",
    "llama3_1": "llama3.1",
    "llama3_2": "llama3.2",
    "gemma": "gemma",
    "gemma3": "gemma",
    "mistral": "mistral",
    "mistral_v2": "mistral",
    "mistral_v3": "mistral-unspaced",
    "zephyr": "zephyr",
}
TURNS = [
    {"role": "user", "content": "\n What's 12345 + 1?\u3000"},
    {"role": "assistant", "content": "<think>\nAdd one.\n</think>\n\n It is 12346. "},
    {"role": "user", "content": "And in 中文, cafe\u0301?"},
]
LAST_REPLY = {"role": "assistant", "content": "Yes."}
# Each with its end of turn. What is kept of the thinking and of the spaces depends on the format.
SCORED_REPLIES = r"\s*(<think>.*</think>)?\s*It is 12346\. ?(<[^<>]+>)\s*(<think>\s*</think>\s*)?Yes\.\2"
SYSTEM = {"role": "system", "content": " Be brief.\n"}
QUESTIONS = ["What is the capital of France?", "And of Germany?", "Name a river in each of the two."]


def our_prompts(folder, conversations):
    lines = "".join(json.dumps(messages) + "\n" for messages in conversations)
    command = [PROGRAM.with_name("flashtape_parity_chat"), folder]
    return json.loads(subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout)


def their_prompt(tokenizer, messages, **options):
    is_prompt = messages[-1]["role"] == "user"
    return tokenizer.apply_chat_template(messages, add_generation_prompt=is_prompt, **options)["input_ids"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in set(KIND_OF_FORMAT.values())}
    return {kind: (folder, save_tokenizer(kind, folder)) for kind, folder in folders.items()}


def test_each_real_template_is_refused_or_gives_the_same_ids(tokenizers):
    from jinja2 import TemplateError

    templates = {path.stem: path.read_text() for path in TEMPLATES.glob("*.jinja")} | {"zephyr": ZEPHYR}
    formats, wrong = {}, []
    for name, template in sorted(templates.items()):
        for folder, _ in tokenizers.values():
            (folder / "chat_template.jinja").write_text(template)
        formats[name] = our_prompts(tokenizers["qwen"][0], [])["format"]
        if formats[name] is None:
            continue
        folder, tokenizer = tokenizers[KIND_OF_FORMAT[formats[name]]]
        conversations = [TURNS[:1], TURNS, [SYSTEM, *TURNS], TURNS[:2], [*TURNS, LAST_REPLY]]
        result = our_prompts(folder, conversations)
        scored = itertools.compress(result["ids"][-1], result["scored"][-1])
        replies = tokenizer.decode(list(scored))
        assert re.fullmatch(SCORED_REPLIES, replies, re.DOTALL), (name, replies)
        assert (
            their_prompt(tokenizer, conversations[2], chat_template=result["template"]) == result["ids"][2]
        ), name
        for messages, found in zip(conversations, result["ids"], strict=True):
            try:
                expected = their_prompt(tokenizer, messages, chat_template=template)
            except TemplateError:
                assert messages[0] is SYSTEM  # which some templates refuse
                continue
            if messages[-1]["role"] == "assistant" and "add_generation_prompt" not in template:
                expected = expected[: len(found)]  # Some templates always start another reply.
            if found != expected:
                wrong.append(name)
                print(name, repr(tokenizer.decode(found)), repr(tokenizer.decode(expected)), sep="\n")
    assert wrong == []
    assert {name: formats[name] for name in FORMAT_OF_TEMPLATE} == FORMAT_OF_TEMPLATE


def chat(model, lines, *flags, **variables):
    command = [PROGRAM, "chat", "--model", model, "--json", "--dtype", "f32", *map(str, flags)]
    result = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]


def their_replies(folder, questions, tokens):
    model, tokenizer = theirs(folder), AutoTokenizer.from_pretrained(folder)
    ends = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    messages, replies = [], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = torch.tensor([their_prompt(tokenizer, messages)])
        ids = model.generate(prompt, max_new_tokens=tokens, do_sample=False)[0, prompt.shape[1] :].tolist()
        text = tokenizer.decode(ids, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
        replies.append({"text": text, "ids": [token for token in ids if token not in ends]})
    return replies


def test_a_real_model_is_downloaded_by_name_and_replies_as_in_transformers(tmp_path):
    expected = their_replies(downloaded(INSTRUCT), QUESTIONS, 60)
    assert chat(INSTRUCT, QUESTIONS, "--tokens", 60, HF_HOME=str(tmp_path)) == expected
    assert "Paris" in expected[0]["text"] and len(expected[0]["ids"]) < 60
    # transformers takes what we have put in the cache.
    cached = AutoTokenizer.from_pretrained(INSTRUCT, cache_dir=tmp_path / "hub", local_files_only=True)
    assert cached.eos_token == "<|im_end|>"


def test_the_generation_config_gives_the_end_tokens_and_the_repetition_penalty(tmp_path):
    save_random("qwen2", tmp_path, max_position_embeddings=400)
    tokenizer = save_tokenizer("qwen", tmp_path, chat_template=(TEMPLATES / "qwen2.jinja").read_text())
    edit_json(
        tmp_path / "generation_config.json",
        {"repetition_penalty": 1.3, "eos_token_id": 703},
        ["_from_model_config"],
    )
    # Our tokenizer has no text for the spare rows, so transformers must not draw them either.
    edit_json(tmp_path / "generation_config.json", {"suppress_tokens": list(range(len(tokenizer), 704))})
    [whole] = their_replies(tmp_path, QUESTIONS[:1], 20)
    assert chat(tmp_path, QUESTIONS[:1], "--tokens", 20)[0]["ids"] == whole["ids"]
    edit_json(tmp_path / "generation_config.json", {"eos_token_id": [703, whole["ids"][5]]})
    assert chat(tmp_path, QUESTIONS[:1])[0]["ids"] == whole["ids"][: whole["ids"].index(whole["ids"][5])]


def test_special_tokens_template_and_generation_settings_go_through_training_and_export(tmp_path):
    source = downloaded(INSTRUCT)
    question = [{"role": "user", "content": QUESTIONS[0]}]
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    sampled = run("sample", "--model", INSTRUCT, "--prompt", prompt, "--temperature", 0, "--stop-at-end")
    assert "Paris" in sampled["text"] and len(sampled["ids"]) < 60

    flags = ["--context", 16, "--batch", 1, "--steps", 1, "--lr", 1e-6, "--val-data", ROOT / ".gitignore"]
    run("train", "--init", INSTRUCT, "--data", ROOT / "README.md", "--out", tmp_path / "run", *flags)
    run("export", "--model", tmp_path / "run", "--weights", "bf16", "--out", tmp_path / "exported")
    for name in (
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
    ):
        assert (tmp_path / "exported" / name).read_bytes() == (source / name).read_bytes()
    config = json.loads((tmp_path / "exported" / "config.json").read_text())
    assert [config[f"{role}_token_id"] for role in ("bos", "eos", "pad")] == [1, 2, 2]
    assert config["dtype"] == "bfloat16"
    assert chat(tmp_path / "run", QUESTIONS[:1])[0]["text"] == sampled["text"]
    assert their_replies(tmp_path / "exported", QUESTIONS[:1], 60)[0]["text"] == sampled["text"]


def test_a_model_of_no_known_format_is_refused_until_one_is_named(tmp_path):
    save_random("qwen2", tmp_path)
    save_tokenizer("qwen", tmp_path)
    ask = ["chat", "--model", tmp_path, "--prompt", "Hi", "--tokens", 3]
    assert "has no chat template" in attempt(*ask).stderr
    (tmp_path / "chat_template.jinja").write_text((TEMPLATES / "phi3.jinja").read_text())
    assert "no format that Flashtape knows; --chat-format names one of chatml, gemma" in attempt(*ask).stderr
    assert "needs the token <bos>" in attempt(*ask, "--chat-format", "gemma").stderr
    assert len(run(*ask, "--chat-format", "chatml")["ids"]) == 3


def test_blank_lines_and_commands_are_no_messages(tmp_path):
    save_random("qwen2", tmp_path, max_position_embeddings=400)
    save_tokenizer("qwen", tmp_path, chat_template=(TEMPLATES / "qwen2.jinja").read_text())
    lines = ["\ufeffOne\\\r", "two\r", " ", "/help", "/clear ", "One\\", "two", "/exit", "Unanswered"]
    expected = run("chat", "--model", tmp_path, "--prompt", "One\ntwo", "--tokens", 8)
    assert chat(tmp_path, lines, "--tokens", 8) == [expected, expected]
