"""Token ids against the tokenizers package."""

import json
import random

import pytest
from program import MODELS, data_file, downloaded, run
from tokenizer_kinds import KINDS, trained
from tokenizers import Tokenizer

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
