"""Exports, as the programs that people give them to read them."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from compare import edit_json, theirs
from families import save_random
from ollama import needs_ollama, serving
from program import FIXED_TEXT, INSTRUCT, PROGRAM, attempt, downloaded, run
from test_gguf import exported, llama_cpp, our_ids
from tokenizer_kinds import save_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
CHAT = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A tape."}]
RACES = int(os.environ.get("FLASHTAPE_TEST_RACES", 40))


def tune(folder, *flags):
    """Trains folder/base on one chat, into folder/run."""
    (folder / "chats.jsonl").write_text(2 * (json.dumps({"messages": CHAT}) + "\n"))
    run(
        "train",
        "--init",
        folder / "base",
        "--data",
        folder / "chats.jsonl",
        "--out",
        folder / "run",
        "--overwrite",
        *flags,
    )
    return folder / "run"


def save_base(kind, folder, **changes):
    save_random(
        "llama3",
        folder / "base",
        vocab_size=len(save_tokenizer(kind, folder / "base")),
        max_position_embeddings=256,
        **changes,
    )


def test_new_tokens_are_tokens_though_the_tokenizers_config_lists_the_old_ones(tmp_path):
    save_random("llama3", tmp_path / "base", vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(downloaded(INSTRUCT) / name, tmp_path / "base")
    assert "added_tokens_decoder" in (tmp_path / "base" / "tokenizer_config.json").read_text()
    model = tune(tmp_path, "--chat-format", "gemma", "--steps", 1, "--lora", 2)
    run("export", "--model", model, "--out", tmp_path / "hf")
    result = attempt("export", "--model", model, "--format", "peft", "--out", tmp_path / "peft")
    assert (
        "vLLM and llama.cpp's converter reject it" in result.stderr
        and "--format hf or --format gguf" in result.stderr
    )
    expected = run("tokenize", "--tokenizer", model, "--data", tmp_path / "chats.jsonl")["ids"]
    assert max(expected) >= 49152
    for export in ("hf", "peft"):
        assert (
            AutoTokenizer.from_pretrained(tmp_path / export).apply_chat_template(CHAT)["input_ids"]
            == expected
        )


@pytest.mark.parametrize("version", [4, 5])
def test_transformers_warns_of_nothing_in_a_llama_3_with_a_large_vocabulary(tmp_path, version):
    older = os.environ.get("FLASHTAPE_TRANSFORMERS_4")
    if version == 4 and not older:
        pytest.skip("FLASHTAPE_TRANSFORMERS_4 names no folder with transformers 4")
    model = save_random("llama3", tmp_path / "base", vocab_size=101000)
    tokenizer = json.loads((downloaded(INSTRUCT) / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"unused{i}": i for i in range(49152, 101000)}
    (tmp_path / "base" / "tokenizer.json").write_text(json.dumps(tokenizer))
    run("export", "--model", tmp_path / "base", "--out", tmp_path / "hf")
    script = """import json, sys, transformers as hf
hf.logging.disable_progress_bar()
ids = hf.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt").input_ids
logits = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1])(ids).logits
print(json.dumps([hf.__version__, ids[0].tolist(), logits[0, -1, :100].tolist()]))"""
    text = FIXED_TEXT[:150]
    environment = os.environ | ({"PYTHONPATH": older} if version == 4 else {})
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "hf", text], env=environment, capture_output=True, text=True
    )
    assert result.stderr == ""
    used, ids, logits = json.loads(result.stdout)
    assert used.startswith(f"{version}.") and ids == our_ids(tmp_path / "hf", tmp_path, text)
    assert torch.allclose(torch.tensor(logits), model(torch.tensor([ids])).logits[0, -1, :100], atol=1e-4)


def test_suppressed_tokens_are_as_in_transformers_and_other_settings_are_named(tmp_path):
    save_base("qwen", tmp_path)
    folder = tmp_path / "hf"
    run("export", "--model", tune(tmp_path, "--steps", 1), "--out", folder)
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    chat = ["chat", "--model", folder, "--prompt", CHAT[0]["content"], "--tokens", 12]
    suppressed = []
    for key in ("suppress_tokens", "begin_suppress_tokens"):
        before = run(*chat)["ids"]
        suppressed = before[:4] if not suppressed else before[:1]
        edit_json(folder / "generation_config.json", {key: suppressed, "top_k": -1})
        expected = theirs(folder).generate(
            **prompt, generation_config=GenerationConfig.from_pretrained(folder), max_new_tokens=12
        )
        assert before != run(*chat)["ids"] == expected[0, prompt["input_ids"].shape[1] :].tolist()
    assert "does not follow" not in attempt(*chat).stderr
    edit_json(
        folder / "generation_config.json", {"do_sample": True, "no_repeat_ngram_size": 2, "num_beams": 1}
    )
    result = attempt(*chat)
    assert result.returncode == 0 and "generation_config.json: no_repeat_ngram_size\n" in result.stderr


def test_a_plain_runs_export_renders_its_prompts_as_the_run_did(tmp_path):
    save_base("llama3", tmp_path)
    (tmp_path / "base" / "chat_template.jinja").write_text("{{ '<|im_start|>' }}")
    (tmp_path / "pairs.jsonl").write_text(2 * '{"prompt": "Two and two:", "completion": " four"}\n')
    flags = ["--chat-format", "plain", "--steps", 40, "--lr", 3e-3, "--out", tmp_path / "run"]
    run("train", "--init", tmp_path / "base", "--data", tmp_path / "pairs.jsonl", *flags)
    run("export", "--model", tmp_path / "run", "--out", tmp_path / "hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Two and two:"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = theirs(tmp_path / "hf").generate(**prompt, max_new_tokens=10, eos_token_id=tokenizer.eos_token_id)
    assert tokenizer.decode(reply[0]) == "<|begin_of_text|>Two and two: four<|eot_id|>"


def test_files_to_share_hold_no_local_path(tmp_path, monkeypatch):
    save_base("qwen", tmp_path)
    edit_json(tmp_path / "base" / "config.json", {"_name_or_path": str(tmp_path / "base")})
    monkeypatch.chdir(tmp_path)
    model = tune(tmp_path, "--steps", 1, "--lora", 2)
    for kind, out in {"peft": "peft", "hf": "hf", "gguf": "gguf/a.gguf"}.items():
        run("export", "--model", model, "--format", kind, "--out", out)
    for file in itertools.chain(
        *((tmp_path / name).iterdir() for name in ("peft", "hf", "gguf", "run/best"))
    ):
        assert tmp_path.name.encode() not in file.read_bytes(), file
    ids = torch.tensor([[1, 2, 3]])
    assert torch.allclose(
        AutoModelForCausalLM.from_pretrained("peft")(ids).logits, theirs("hf")(ids).logits, atol=1e-4
    )
    save_base("qwen", tmp_path, initializer_range=0.5)
    assert "is not the one that the adapter in peft" in attempt("sample", "--model", "peft").stderr


@needs_llama_cpp
def test_llama_cpp_passes_over_a_character_that_the_model_lacks_and_stops_at_no_other(tmp_path):
    (tmp_path / "a.txt").write_text("Zo? é 注意!\n#$%&'()*+,-." * 100)
    run(
        "train",
        "--data",
        tmp_path / "a.txt",
        "--layers",
        1,
        "--steps",
        60,
        "--warmup",
        5,
        "--out",
        tmp_path / "run",
    )
    sampled = run(
        "sample", "--model", tmp_path / "run", "--prompt", "Zo?", "--tokens", 40, "--temperature", 0
    )
    with llama_cpp(exported(tmp_path / "run", tmp_path)) as post:
        assert post("/tokenize", content="é 注意!\n")["tokens"] == our_ids(
            tmp_path / "run", tmp_path, "é 注意!\n"
        )
        assert post("/completion", prompt="Zoë?", n_predict=40, temperature=0)["content"] == sampled["text"]


@needs_llama_cpp
@pytest.mark.parametrize("options", [{}, {"legacy": False}, {"legacy": True}])
def test_a_llama_2_tokenizer_gives_chatml_the_same_ids_in_training_and_in_both_exports(tmp_path, options):
    save_base("llama2", tmp_path)
    edit_json(tmp_path / "base" / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"} | options)
    model = tune(tmp_path, "--steps", 1)
    trained_on = run("tokenize", "--tokenizer", model, "--data", tmp_path / "chats.jsonl")["ids"]
    run("export", "--model", model, "--out", tmp_path / "hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == trained_on
    assert tokenizer.convert_ids_to_tokens(trained_on[2]).startswith("\u2581") == options.get("legacy", False)
    with llama_cpp(exported(model, tmp_path)) as post:
        prompt = post("/apply-template", messages=CHAT[:1])["prompt"]
        ids = post("/tokenize", content=prompt, add_special=True, parse_special=True)["tokens"]
    assert ids == tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@needs_ollama
@pytest.mark.parametrize("kind", ["qwen", "llama3"])
def test_ollama_recognises_chatml_in_the_gguf_file_alone(tmp_path, ollama, kind):
    save_base(kind, tmp_path)
    exported(tune(tmp_path, "--steps", 60, "--lr", 3e-3), tmp_path)
    (tmp_path / "Modelfile").write_text("FROM ./f32.gguf")
    ollama.create(tmp_path / "Modelfile")
    assert "<|im_start|>" in ollama.post("/api/show", model="model")["template"]
    reply = ollama.chat(CHAT[:1], options={"temperature": 0, "num_predict": 20})
    assert (reply["message"]["content"], reply["done_reason"]) == (CHAT[1]["content"], "stop")


@needs_ollama
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama3.1", "llama3"),
        ("gemma", "gemma"),
        ("zephyr", "llama2"),
        ("mistral", "mistral"),
        ("own", "qwen"),
    ],
)
def test_the_modelfile_gives_ollama_each_formats_prompts(tmp_path, ollama, name, kind):
    save_base(kind, tmp_path)
    if name == "own":  # with a default system message that looks like a template's or a Modelfile's end
        (tmp_path / "base" / "chat_template.jinja").write_text(
            "{% if messages[0].role != 'system' %}"
            '{{ \'<|im_start|>system\nSay """ \nSYSTEM `.<|im_end|>\n\' }}{% endif %}'
            "{% for m in messages %}"
            "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
            "{{ '<|im_start|>assistant\n' }}"
        )
    model = tune(tmp_path, "--chat-format", name, "--steps", 1)
    run("export", "--model", model, "--out", tmp_path / "hf")
    ollama.create(exported(model, tmp_path).with_suffix(".Modelfile"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    for messages in (CHAT[:1], [{"role": "system", "content": "Be brief."}, *CHAT, CHAT[0]]):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        found = ollama.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert found == expected.removeprefix(tokenizer.bos_token or "")


class TwoModels:
    """They differ in every file, and only the second has a chat template."""

    def __init__(self, folder):
        self.sources, self.files = [folder / "first", folder / "second"], []
        for source, kind, theta in zip(self.sources, ("qwen", "llama3"), (100.0, 900.0), strict=True):
            model = save_random(
                "llama2", source, rope_parameters={"rope_type": "default", "rope_theta": theta}
            )
            model.lm_head.weight.data *= theta
            model.save_pretrained(source)
            save_tokenizer(kind, source, chat_template="{{ messages }}" if kind == "llama3" else None)
            run("export", "--model", source, "--out", source / "export")
            self.files.append(self.visible(source / "export"))

    @staticmethod
    def visible(folder):
        return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}

    def command(self, which, out, *flags):
        return [PROGRAM, "export", "--model", self.sources[which], "--out", out, *flags]

    def loaded_from(self, folder):
        """Which model transformers loads, all of whose files must be there; or None if it refuses."""
        try:
            AutoModelForCausalLM.from_pretrained(folder)
        except (OSError, ValueError):
            return None
        assert self.visible(folder) in self.files
        return self.files.index(self.visible(folder))


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    return TwoModels(tmp_path_factory.mktemp("two"))


def test_of_two_exports_that_race_one_wins_whole(tmp_path, two_models):
    for race in range(RACES):
        out, flags = tmp_path / str(race), ["--overwrite"] * (race % 2)
        racers = [
            subprocess.Popen(two_models.command(which, out, *flags), stderr=subprocess.PIPE, text=True)
            for which in (0, 1)
        ]
        errors = [racer.communicate()[1] for racer in racers]
        winner = two_models.loaded_from(out)
        assert racers[winner].returncode == 0
        assert racers[1 - winner].returncode == 0 if flags else "already holds" in errors[1 - winner]
        assert len(list(out.iterdir())) == len(two_models.files[winner])


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.parametrize("earlier", [None, 0, 1])
@pytest.mark.parametrize("calls", ["rename", "unlink"])
def test_a_kill_at_any_rename_or_removal_leaves_one_model_or_none(tmp_path, two_models, earlier, calls):
    new, outcomes = int(earlier == 0), []
    for count in itertools.count(1):
        out = tmp_path / str(count)
        if earlier is not None:
            shutil.copytree(two_models.sources[earlier] / "export", out)
        killing = ["strace", "-o", os.devnull, "-e", f"inject=/^{calls}:signal=KILL:when={count}"]
        if subprocess.run([*killing, *two_models.command(new, out, "--overwrite")]).returncode == 0:
            break
        outcomes.append(two_models.loaded_from(out))
        subprocess.run(two_models.command(new, out, "--overwrite"), check=True)
        assert two_models.loaded_from(out) == new
    print(f"after each kill, transformers loaded {outcomes}")
    assert (len(outcomes) >= 5 and None in outcomes) if calls == "rename" else len(outcomes) >= 2
