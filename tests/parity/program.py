"""Runs what the build made, and finds the files that the tests compare on."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("FLASHTAPE_PROGRAM", ROOT / "build" / "flashtape"))
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
# A text that never changes, so that a near tie between two tokens cannot come and go.
FIXED_TEXT = (ROOT / "tests" / "parity" / "fixed_text.txt").read_text()
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def attempt(*arguments):
    command = [PROGRAM, *map(str, arguments), "--json"]
    in_f32 = [] if "--dtype" in command or "export" in command else ["--dtype", "f32"]
    return subprocess.run(command + in_f32, capture_output=True, text=True)


def run(*arguments):
    """The last line of the output."""
    result = attempt(*arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.split("\n")[-2])


def downloaded(name):
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        files += ["generation_config.json", "special_tokens_map.json"]
        return Path(snapshot_download(name, allow_patterns=files))
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def data_file(name):
    path = Path(os.environ.get("FLASHTAPE_TEST_DATA", "")) / name
    if not path.exists():
        pytest.skip(f"FLASHTAPE_TEST_DATA has no {name}")
    return path
