"""Token ids against the tokenizers package."""

import json
import random

import pytest
from compare import edit_json
from families import save_random
from program import MODELS, data_file, downloaded, run
from tokenizer_kinds import KINDS, save_tokenizer, trained
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

AWKWARD = [
    *" \t\n\v\f\x1c\x85\xa0\u180e\u2003\u2028\u3000'sdmtA09²٣Ⅷ½é\u0301注😀\ufeff",
    "'re",
    "'LL",
    "  ",
    "\r\n",
    " the",
    "<|endoftext|>",
    "<|im_",
    "<|im_end|>",
    *"\u2581\u017f\u1100\u1161\u11a8\u212b\u0323\u07fd\U00011935\U00011930",
    "<s>",
    "</s>",
    "<0x41>",
    ".\n\n",
    "1234",
    "> </",
]


def random_unicode(seed):
    dice = random.Random(seed)

    def piece():
        if dice.random() < 0.6:
            return dice.choice(AWKWARD) * dice.choice([1] * 300 + [2, 3, 1500])
        code = dice.randrange(dice.choice([0x80, 0x3000, 0x20000, 0x110000]))
        return "?" if 0xD800 <= code < 0xE000 else chr(code)

    return "".join(piece() for _ in range(60_000)) + "\n"


def check(scratch, path, text):
    """JSON Lines carries the string as it is, with its line ends."""
    (scratch / "text.jsonl").write_text(json.dumps({"text": text}))
    found = run("tokenize", "--tokenizer", path, "--data", scratch / "text.jsonl")["ids"]
    expected = Tokenizer.from_file(str(path)).encode(text).ids
    first = next((i for i, (a, b) in enumerate(zip(found, expected, strict=False)) if a != b), None)
    assert (first, len(found)) == (None, len(expected))


def text_of(source):
    return random_unicode(source) if isinstance(source, int) else data_file(source).read_bytes().decode()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("source", ["tinyshakespeare.txt", "sanguo_yanyi.txt", 0, 1])
def test_a_real_tokenizer_gives_the_same_ids(tmp_path, name, source):
    check(tmp_path, downloaded(name) / "tokenizer.json", text_of(source))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["tinyshakespeare.txt", "sanguo_yanyi.txt", 0])
def test_each_kind_of_tokenizer_gives_the_same_ids(tmp_path, kind, source):
    trained(kind).save(str(tmp_path / "tokenizer.json"))
    check(tmp_path, tmp_path / "tokenizer.json", text_of(source))


@pytest.mark.parametrize(
    ("kind", "end"), [("mistral", "</s>"), ("llama3", "<|end_of_text|>"), ("gemma", "<eos>")]
)
def test_each_document_gets_the_start_token_and_ends_with_the_end_token(tmp_path, kind, end):
    tokenizer = trained(kind)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text('{"text": "the tape"}\n{"text": "the ledger"}\n')
    found = run("tokenize", "--tokenizer", tmp_path / "tokenizer.json", "--data", tmp_path / "a.jsonl")["ids"]
    first, second = tokenizer.encode("the tape").ids, tokenizer.encode("the ledger").ids
    assert found == [*first, tokenizer.token_to_id(end), *second]


@pytest.mark.parametrize(
    ("digits", "byte_level", "model"),
    [
        (None, {}, {}),
        (None, {"add_prefix_space": True}, {"ignore_merges": True}),
        (None, {"use_regex": False}, {}),
        (False, {"add_prefix_space": True}, {}),
        (True, {}, {}),
    ],
)
def test_our_own_tokenizer_and_its_variations_give_the_same_ids(tmp_path, digits, byte_level, model):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": random_unicode(2)}))
    run(
        "tokenize",
        "--tokenizer",
        "bpe",
        "--vocab",
        2000,
        "--data",
        tmp_path / "a.jsonl",
        "--out",
        tmp_path / "a.bin",
    )
    path = tmp_path / "a.tokenizer.json"
    described = json.loads(path.read_text())
    stages = [{"type": "Digits", "individual_digits": digits}] * (digits is not None)
    described["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [*stages, described["pre_tokenizer"] | byte_level],
    }
    described["model"] |= model
    path.write_text(json.dumps(described))
    check(tmp_path, path, random_unicode(3))


def check_folder(folder, *texts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for text in texts:
        (folder / "text.jsonl").write_text(json.dumps({"text": text}))
        assert (
            run("tokenize", "--tokenizer", folder, "--data", folder / "text.jsonl")["ids"]
            == tokenizer(text)["input_ids"]
        ), text
    return tokenizer


def test_tokens_that_only_the_config_lists_are_tokens(tmp_path):
    size = len(save_tokenizer("qwen", tmp_path))
    listed = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    listed += [
        {"id": size, "content": "<|tool_call|>", "special": True},
        {"id": size + 1, "content": "flashtape", "special": False},
    ]
    edit_json(
        tmp_path / "tokenizer_config.json",
        {"added_tokens_decoder": {token.pop("id"): token for token in listed}, "pad_token": "<pad>"},
    )
    tokenizer = check_folder(tmp_path, "a<|tool_call|> flashtape<pad><|im_end|>")
    assert len(tokenizer) == size + 3


@pytest.mark.parametrize("kind", ["qwen", "mistral", "llama2"])
def test_the_options_of_added_tokens_count(tmp_path, kind):
    tokenizer = Tokenizer.from_str(trained(kind).to_str())
    options = {
        "<l>": {"lstrip": True},
        "<r>": {"rstrip": True},
        "<b>": {"lstrip": True, "rstrip": True},
        "tap": {"single_word": True},
        "ñ": {},
    }
    tokenizer.add_tokens([AddedToken(text, normalized=False, **chosen) for text, chosen in options.items()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    dice = random.Random(0)
    pieces = [*options, " ", "\n", "\u3000", "e", "_", "é", "1", ".", "\U0005f000"]
    check(tmp_path, tmp_path / "tokenizer.json", "".join(dice.choices(pieces, k=3000)) + "\n")


def test_a_tokenizer_that_appends_its_end_token_loads_and_continues_a_prompt(tmp_path):
    save_random("llama2", tmp_path)
    save_tokenizer("mistral", tmp_path)
    sample = ["sample", "--model", tmp_path, "--prompt", "the tape", "--tokens", 5, "--temperature", 0]
    before = run(*sample)
    save_tokenizer("mistral", tmp_path, add_bos_token=True, add_eos_token=True)
    assert check_folder(tmp_path, "the tape")("a")["input_ids"][-1] == 2
    assert run(*sample) == before


@pytest.mark.parametrize("options", [{}, {"add_bos_token": True, "add_eos_token": True}])
def test_a_folder_with_only_a_vocabulary_and_merges_gives_the_same_ids(tmp_path, options):
    Tokenizer.from_file(str(downloaded(MODELS[0]) / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text('{"[PAD]": 50257}')
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "GPT2Tokenizer"} | options)
    )
    check_folder(tmp_path, "It's [PAD] here<|endoftext|>\n")


@pytest.mark.parametrize("family", ["llama2", "mistral"])
@pytest.mark.parametrize("options", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_tokenizer_of_llamas_class_gets_the_stages_that_transformers_gives_it(tmp_path, family, options):
    save_random(family, tmp_path)
    save_tokenizer("llama2", tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"} | options)
    check_folder(tmp_path, "the tape</s>the ledger <s> the op", " the tape")
