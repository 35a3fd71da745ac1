"""Real chat templates, which are read where their packages are installed, and random chats for them."""

import ast
import importlib.util
import json
import random
import subprocess
from pathlib import Path

import pytest
from program import PROGRAM

WORDS = [
    "Hi",
    "what's",
    "12345 + 1?",
    "中文",
    "cafe\u0301",
    "😀",
    '"q"',
    "a\\b",
    "<b>&",
    "x\n\ny",
    "{{ 1 }}",
    "\u3000",
]


def folder_of(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"the {package} package, which has templates, is not installed")
    return Path(spec.origin).parent


def trl_template(name):
    return (folder_of("trl") / "chat_templates" / f"{name}.jinja").read_text()


def trl_templates():
    return {
        path.stem: path.read_text() for path in sorted((folder_of("trl") / "chat_templates").glob("*.jinja"))
    }


def unsloth_templates():
    """Importing the package needs a GPU, so its source is only parsed."""
    folder = folder_of("unsloth")
    found = {path.stem: path.read_text() for path in sorted(folder.parent.glob("studio/**/*.jinja"))}
    for node in ast.parse((folder / "chat_templates.py").read_text()).body:
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Constant)
            and "{%" in str(node.value.value)
        ):
            found[ast.unparse(node.targets[0])] = node.value.value
    return found


def random_chat(dice):
    def text():
        return (
            dice.choice(["", "", " ", "\n"])
            + " ".join(dice.choices(WORDS, k=dice.randint(1, 3)))
            + dice.choice(["", "", " ", "\n"])
        )

    def reply():
        message = {"role": "assistant", "content": text()}
        if thinks and dice.random() < 0.7:
            message["reasoning_content"] = text()
        elif thinks:
            message["content"] = f"<think>\n{text()}\n</think>\n\n{text()}"
        return message

    def call(number):
        arguments = {
            "where": text(),
            "days": dice.choice([3, 0.5, 1e-7, True]),
            "more": dice.choice([["a", 1], {"z": None, "a": "b"}]),
        }
        function = {
            "name": "weather",
            "arguments": json.dumps(arguments) if dice.random() < 0.15 else arguments,
        }
        return {"id": f"call{number:05}", "type": "function", "function": function}

    has_tools, thinks = dice.random() < 0.5, dice.random() < 0.5
    messages = [{"role": "system", "content": text()}] * (dice.random() < 0.5)
    for _ in range(dice.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if has_tools and dice.random() < 0.6:
            calls = [call(len(messages) * 10 + i) for i in range(dice.choice([1, 1, 2]))]
            messages.append(reply() | {"content": dice.choice([None, "", text()]), "tool_calls": calls})
            messages += [
                {"role": "tool", "name": "weather", "tool_call_id": one["id"], "content": text()}
                for one in calls
            ]
        messages.append(reply())
    if dice.random() < 0.25:  # Turns out of order, or a chat that ends before the reply.
        del messages[dice.choice([-1, dice.randrange(len(messages))])]
    chat = {"messages": messages}
    if has_tools:
        properties = {
            "where": {"type": "string", "description": text(), "enum": ["b", "a"]},
            "days": {"type": "number", "description": "How many", "default": 1},
            "more": {"type": "array", "description": "Others", "items": {"type": "string"}},
        }
        parameters = {"type": "object", "properties": properties, "required": ["where"]}
        chat["tools"] = [
            {
                "type": "function",
                "function": {"name": "weather", "description": text(), "parameters": parameters},
            }
        ]
    if dice.random() < 0.2:
        chat["chat_template_kwargs"] = {"enable_thinking": dice.random() < 0.5}
    return chat


def random_chats(seed, count):
    dice = random.Random(seed)
    return [random_chat(dice) for _ in range(count)]


def ours(folder, requests):
    """One answer of tests/parity/chat_driver.cpp for each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [PROGRAM.with_name("flashtape_parity_chat"), folder]
    output = subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout
    return [json.loads(line) for line in output.split("\n")[:-1]]


def theirs(tokenizer, template, chat, **options):
    """What transformers gives, or None if it refuses."""
    variables = chat.get("chat_template_kwargs", {})
    try:
        return tokenizer.apply_chat_template(
            chat["messages"], tools=chat.get("tools"), chat_template=template, **variables, **options
        )
    except Exception:
        return None
