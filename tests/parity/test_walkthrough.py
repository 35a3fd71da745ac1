"""The commands of docs/from-text-to-chat.md. FLASHTAPE_TEST_FULL=1 gives them their whole time."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from ollama import needs_ollama, serving
from program import PROGRAM, ROOT
from test_docs import FENCED

ANSWER = "I am Tapey, a small assistant that answers questions about Flashtape."


@needs_ollama
@pytest.mark.skipif(not shutil.which("llama-cli"), reason="llama.cpp is not on the PATH")
def test_the_model_gives_its_trained_answer_in_all_four_programs(tmp_path):
    for name in ("docs", "examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "run").symlink_to(PROGRAM)
    answers = 0
    with serving(tmp_path) as ollama:
        for language, code in FENCED.findall((ROOT / "docs" / "from-text-to-chat.md").read_text()):
            if not os.environ.get("FLASHTAPE_TEST_FULL"):
                lengths = {
                    "--preset": "--depth 3 --steps 200",
                    "--resume": "--steps 240",
                    "--init": "--steps 40",
                }
                for flag, length in lengths.items():
                    code = re.sub(rf"({flag}.*)--minutes \S+", rf"\1{length}", code)
            command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
            result = subprocess.run(
                command,
                cwd=tmp_path,
                env=os.environ | ollama.variables,
                input="",
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert result.returncode == 0, result.stderr
            if "Who are you?" in code:
                assert ANSWER in result.stdout, code
                answers += 1
    assert answers == 4
