"""Conversations against transformers'."""

import json
import os
import subprocess

import torch
from compare import edit_json, theirs
from families import save_random
from program import INSTRUCT, PROGRAM, ROOT, attempt, downloaded, run
from templates import trl_template
from tokenizer_kinds import save_tokenizer
from transformers import AutoTokenizer

QUESTIONS = ["What is the capital of France?", "And of Germany?", "Name a river in each of the two."]


def their_prompt(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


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
    tokenizer = save_tokenizer("qwen", tmp_path, chat_template=trl_template("qwen2"))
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


def test_a_model_with_no_usable_template_is_refused_until_one_is_named(tmp_path):
    save_random("qwen2", tmp_path)
    save_tokenizer("qwen", tmp_path)
    ask = ["chat", "--model", tmp_path, "--prompt", "Hi", "--tokens", 3]
    assert "has no chat template" in attempt(*ask).stderr
    (tmp_path / "chat_template.jinja").write_text("\n{% import 'other' as other %}")
    assert (
        'chat_template.jinja: the chat template is unusable: line 2: the statement "import"'
        in attempt(*ask).stderr
    )
    assert "needs the token <start_of_turn>" in attempt(*ask, "--chat-format", "gemma").stderr
    assert len(run(*ask, "--chat-format", "chatml")["ids"]) == 3


def test_tools_and_their_results_reach_the_model_as_in_transformers(tmp_path):
    save_random("qwen2", tmp_path, max_position_embeddings=900)
    tokenizer = save_tokenizer("qwen", tmp_path, chat_template=trl_template("qwen2_5"))
    edit_json(
        tmp_path / "generation_config.json",
        {"suppress_tokens": list(range(len(tokenizer), 704))},
        ["_from_model_config"],
    )
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    call, answer = chat(tmp_path, ["Hi", "/tool 12"], "--tokens", 6, "--tools", tmp_path / "tools.json")
    turns = zip(["user", "assistant", "tool"], ["Hi", call["text"], "12"], strict=True)
    prompt = their_prompt(tokenizer, [{"role": role, "content": text} for role, text in turns], tools=tools)
    assert (
        answer["ids"]
        == theirs(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :].tolist()
    )


def test_blank_lines_and_commands_are_no_messages(tmp_path):
    save_random("qwen2", tmp_path, max_position_embeddings=400)
    save_tokenizer("qwen", tmp_path, chat_template=trl_template("qwen2"))
    lines = ["\ufeffOne\\\r", "two\r", " ", "/help", "/clear ", "One\\", "two", "/exit", "Unanswered"]
    expected = run("chat", "--model", tmp_path, "--prompt", "One\ntwo", "--tokens", 8)
    assert chat(tmp_path, lines, "--tokens", 8) == [expected, expected]
