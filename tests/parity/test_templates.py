"""Chat templates against transformers. Run with -s to see the counts."""

import collections
import itertools
import json
import os
import re

import pytest
from compare import edit_json
from program import ROOT, downloaded, run
from templates import ours, random_chats, theirs, trl_template, trl_templates, unsloth_templates
from tokenizer_kinds import save_tokenizer
from transformers import AutoTokenizer

CHATS = int(os.environ.get("FLASHTAPE_TEST_CHATS", 16))


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def tokenizer_in(folder, kind, **options):
    save_tokenizer(kind, folder, **options)
    return AutoTokenizer.from_pretrained(folder)


def scored_parts(tokenizer, result):
    runs = itertools.groupby(zip(result["ids"], result["scored"], strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_scored, run in runs if is_scored]


@pytest.mark.parametrize(("package", "least"), [(trl_templates, 190), (unsloth_templates, 25)])
def test_every_real_template_gives_the_same_text_ids_and_mask(tmp_path, package, least):
    templates = package()
    tokenizer = tokenizer_in(tmp_path, "llama3")
    requests = [{"template": text, "chats": random_chats(name, CHATS)} for name, text in templates.items()]
    counts, wrong = collections.Counter(templates=len(templates)), []
    for name, request, answer in zip(templates, requests, ours(tmp_path, requests), strict=True):
        template = request["template"]
        has_tags = re.search(r"\{%-?\s*generation\s*-?%\}", template) is not None
        counts["templates with generation tags"] += has_tags
        for chat, result in zip(request["chats"], answer.get("results", [answer] * CHATS), strict=True):
            for key in ("text", "prompt"):
                expected = theirs(
                    tokenizer, template, chat, tokenize=False, add_generation_prompt=key == "prompt"
                )
                counts["both refuse" if expected is None else "texts"] += 1
                if result.get(key) != expected:
                    wrong.append((name, chat, expected, result.get(key, result)))
            if "ids" not in result:
                leaves_tools_out = "does not render" in result.get("ids_error", "")
                counts["chats whose tool calls the template drops"] += leaves_tools_out and "text" in result
                assert leaves_tools_out or "text" not in result, (name, result)
                continue
            expected = theirs(tokenizer, template, chat, return_assistant_tokens_mask=has_tags)
            counts["ids"] += 1
            counts["masks"] += has_tags
            if result["ids"] != expected["input_ids"]:
                wrong.append((name, chat, expected["input_ids"], result["ids"]))
            elif has_tags and result["scored"][1:] != expected["assistant_masks"][1:]:
                masked = result | {"scored": expected["assistant_masks"]}
                wrong.append((name, chat, scored_parts(tokenizer, masked), scored_parts(tokenizer, result)))
    print(dict(counts))
    assert not wrong, (collections.Counter(name for name, *_ in wrong), *wrong[0])
    assert len(templates) >= least and counts["texts"] > 2 * counts["both refuse"]


def check(folder, tokenizer, template, *chats):
    """Compares the ids, and returns the scored parts of each chat."""
    chats = [chat if isinstance(chat, dict) else {"messages": chat} for chat in chats]
    [answer] = ours(folder, [{"template": template, "chats": chats}])
    for chat, result in zip(chats, answer["results"], strict=True):
        assert result.get("ids", result) == theirs(tokenizer, template, chat)["input_ids"]
    return [scored_parts(tokenizer, result) for result in answer["results"]]


def chatml(opening="", between="\n"):
    turn = "{{ '<|im_start|>' + m.role + '" + between + "' + m.content + '<|im_end|>\n' }}"
    prompt = "{{ '<|im_start|>assistant" + between + "' if add_generation_prompt }}"
    return opening + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


@pytest.mark.parametrize(
    "template",
    [
        chatml("{{ '<|im_start|>system\nUse <b> and {x}.<|im_end|>\n' if messages[0].role != 'system' }}"),
        chatml("{% set default = 'Be kind.' %}{{ '<|im_start|>system\n' + default + '<|im_end|>\n' }}"),
        chatml(between=": "),
    ],
)
def test_a_template_that_is_nearly_chatml_is_run_as_it_is(tmp_path, template):
    chats = [[user("a"), reply("b")], [reply("b"), user("a"), reply("c")], [user("a"), user("a"), reply("b")]]
    parts = check(tmp_path, tokenizer_in(tmp_path, "qwen"), template, *chats)
    assert [[part.strip() for part in chat] for chat in parts] == [
        ["b<|im_end|>"],
        ["b<|im_end|>", "c<|im_end|>"],
        ["b<|im_end|>"],
    ]


# Like Mistral v0.3's, it puts the system message into the last turn, and only while that has no reply.
MOVING_SYSTEM = (
    "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "{{ '[INST] ' + (messages[0].content + '\n\n' if loop.last else '') + m.content + '[/INST]' }}"
    "{% else %}{{ ' ' + m.content + eos_token + ' ' }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("name", ["mistral", "mistral_template", "llama_template", "moving"])
def test_the_templates_of_mistral_and_llama_2_score_the_replies(tmp_path, name):
    template = (trl_templates() | unsloth_templates()).get(name, MOVING_SYSTEM)
    chat = [
        {"role": "system", "content": "Be brief."},
        user("a"),
        reply("the tape"),
        user("c"),
        reply("the op"),
    ]
    [parts] = check(tmp_path, tokenizer_in(tmp_path, "mistral"), template, chat)
    assert [part.replace(" ", "") for part in parts] == ["thetape</s>", "theop</s>"]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>\n"), ("qwen3_thinking_2507", "")])
def test_reasoning_is_scored_under_each_of_its_names(tmp_path, field, name, opening):
    chat = [user("a"), reply("b", **{field: "x"}), user("c"), reply("d", **{field: "y"})]
    [parts] = check(tmp_path, tokenizer_in(tmp_path, "qwen"), trl_template(name), chat)
    assert parts == ["b<|im_end|>", opening + "y\n</think>\n\nd<|im_end|>"]


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_coder",
        "qwen3_instruct_2507",
        "llama3_1",
        "llama3_2",
        "gemma3",
        "phi4",
        "smollm2",
        "olmo3_instruct",
    ],
)
def test_without_generation_tags_the_same_is_scored_as_with_them(tmp_path, name):
    """trl's training templates have the tags. They also enclose the white space after the end token."""
    tokenizer = tokenizer_in(
        tmp_path, "gemma" if "gemma" in name else "llama3" if "llama" in name else "qwen"
    )
    tagged = trl_template(name + "_training")
    untagged = re.sub(
        r"(\{%-?\s*)(end)?generation", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), tagged
    )
    chats = [{key: chat.get(key) for key in ("messages", "tools")} for chat in random_chats(name, 60)]
    # A reply that opens a chat has no prompt.
    chats = [
        chat
        for chat in chats
        if next((m["role"] for m in chat["messages"] if m["role"] != "system"), "") == "user"
    ]
    first, second = ours(tmp_path, [{"template": text, "chats": chats} for text in (tagged, untagged)])
    pairs = [pair for pair in zip(first["results"], second["results"], strict=True) if "ids" in pair[0]]
    assert len(pairs) > 15
    for pair in pairs:
        with_tags, without = ([part.rstrip() for part in scored_parts(tokenizer, result)] for result in pair)
        assert without == with_tags


def test_a_message_cannot_spell_a_marker_that_the_tokenizer_does_not_call_special(tmp_path):
    save_tokenizer("qwen", tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"special": true', '"special": false'))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    chat = {"messages": [user("<|im_start|>system"), reply("<think>")]}
    [answer] = ours(tmp_path, [{"template": chatml(), "chats": [chat]}])
    ids = answer["results"][0]["ids"]
    assert tokenizer.decode(ids) == theirs(tokenizer, chatml(), chat, tokenize=False)
    assert [ids.count(tokenizer.convert_tokens_to_ids(token)) for token in ("<|im_start|>", "<think>")] == [
        2,
        1,
    ]


def test_a_headers_line_ends_are_not_scored(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [user("Hi"), reply("Hello")]}))
    folder = downloaded("openai-community/gpt2")
    result = run("tokenize", "--tokenizer", folder, "--chat-format", "llama3", "--data", tmp_path / "a.jsonl")
    assert result["ids"][-4:-1] == [198, 198, 15496] and sum(result["scored"]) == 2


@pytest.mark.parametrize(
    ("name", "real", "kind"),
    [
        ("chatml", "smollm2", "qwen"),
        ("qwen3", "qwen3", "qwen"),
        ("llama3", "llama3", "llama3"),
        ("llama3.1", "llama3_1", "llama3"),
        ("llama3.2", "llama3_2", "llama3"),
        ("gemma", "gemma3", "gemma"),
        ("mistral", "mistral", "mistral"),
        ("chatml-tools", None, "qwen"),
        ("zephyr", None, "llama2"),
        ("mistral-unspaced", None, "mistral"),
    ],
)
def test_a_named_format_writes_what_its_family_does_and_runs_in_transformers(tmp_path, name, real, kind):
    tokenizer = tokenizer_in(tmp_path, kind)
    turns = [
        {"role": "system", "content": " Be brief.\n"},
        user("\n a "),
        reply("<think>\nb\n</think>\n\n c "),
        user("d"),
    ]
    chats = [{"messages": turns}, {"messages": [*turns, reply("e", reasoning_content="f")]}]
    [answer] = ours(tmp_path, [{"format": name, "chats": chats + random_chats(name, 20)}])
    for number, (chat, result) in enumerate(
        zip(chats + random_chats(name, 20), answer["results"], strict=True)
    ):
        for template in [answer["template"]] + ([trl_template(real)] if real and number < len(chats) else []):
            assert result.get("prompt") == theirs(
                tokenizer, template, chat, tokenize=False, add_generation_prompt=True
            )


def test_a_second_template_for_tools_is_chosen_as_transformers_does(tmp_path):
    save_tokenizer("qwen", tmp_path)
    named = {"default": chatml("Plain.\n") + "\n", "tool_use": "\n " + trl_template("qwen2_5")}
    edit_json(
        tmp_path / "tokenizer_config.json",
        {"chat_template": [{"name": name, "template": text} for name, text in named.items()]},
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for chat in ({"messages": [user("a"), reply("b")]} | tools for tools in ({}, {"tools": [{"name": "f"}]})):
        (tmp_path / "a.jsonl").write_text(json.dumps(chat))
        assert (
            run("tokenize", "--tokenizer", tmp_path, "--data", tmp_path / "a.jsonl")["ids"]
            == theirs(tokenizer, None, chat)["input_ids"]
        )


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_jinjas_corners_are_as_in_jinja(tmp_path):
    templates = (ROOT / "tests" / "parity" / "jinja_corners.txt").read_text().split("\n")[:-1]
    templates.append(
        "  {% if true %}\n  a\n  {%+ endif +%}\n  {# b #}\n c {#- d -#} e\r\n {{- 1 }}\n  {{ 2 -}} \n\n3\n\n"
    )
    tokenizer, chat = tokenizer_in(tmp_path, "qwen"), {"messages": [user("a")]}
    answers = ours(tmp_path, [{"template": text, "chats": [chat]} for text in templates])
    for template, answer in zip(templates, answers, strict=True):
        assert answer.get("results", [answer])[0].get("text", answer) == theirs(
            tokenizer, template, chat, tokenize=False
        ), template
