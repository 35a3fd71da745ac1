"""The examples with models of their own, built outside the checkout in the folder FLASHTAPE_EXAMPLES."""

import json
import math
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "examples"
FOLDER = Path(os.environ.get("FLASHTAPE_EXAMPLES", "unset")).absolute()
HAS_GPU = shutil.which("nvidia-smi") is not None
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="there is no GPU"))]
# The loss of guessing, and the held-out loss to reach. The table's random operands leave about 0.69.
LOSSES = {
    "vision_transformer": (math.log(8), 0.1),
    "mixture_of_experts": (math.log(13), 0.8),
}

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="FLASHTAPE_EXAMPLES names no folder")


def command(example, *arguments):
    return [str(part) for part in (FOLDER / example, *arguments, "--json")]


def rows(example, *arguments, launcher=()):
    result = subprocess.run(
        [*launcher, *command(example, *arguments)], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def tensors_of(run):
    """The bytes of a checkpoint's weights and optimiser state, without its header."""
    data = (run / "model.safetensors").read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]


@pytest.mark.parametrize("example", LOSSES)
def test_is_short_and_has_no_loop_or_checkpoint_code(example):
    source = (SOURCES / f"{example}.cpp").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 120
    assert [
        word for word in ("Tape", "backward", "Optimizer", "AdamW", ".save(", "safetensors") if word in source
    ] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", LOSSES)
def test_learns_and_resumes_bit_for_bit_after_a_kill(example, device, tmp_path):
    flags = ["train", "--device", device, "--deterministic", "--checkpoint-every", 30]
    whole = rows(example, *flags, "--out", tmp_path / "whole")
    guessing, goal = LOSSES[example]
    assert whole[0]["train_loss"] == pytest.approx(guessing, abs=0.3)
    assert whole[-1]["val_loss"] < goal

    with subprocess.Popen(
        command(example, *flags, "--out", tmp_path / "cut"), stdout=subprocess.PIPE
    ) as process:
        next(line for line in process.stdout if json.loads(line)["step"] >= 40)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = rows(example, "train", "--resume", "--out", tmp_path / "cut")
    assert 30 < resumed[0]["step"] < whole[-1]["step"]
    assert resumed[-1]["val_loss"] == whole[-1]["val_loss"]
    assert tensors_of(tmp_path / "cut") == tensors_of(tmp_path / "whole")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", LOSSES)
def test_report_and_plan(example, device, tmp_path):
    flags = ["--device", device, "--dtype", "f32", "--batch", 4]
    compared = rows(example, "compare", *flags, "--context", 64, 256, "--report", tmp_path / "report.html")
    assert [(row["context"], row["attention"]) for row in compared] == [
        (context, attention) for context in (64, 256) for attention in ("fused", "unfused")
    ]
    fused, unfused = compared[2:]
    assert (
        unfused["attention_saved_bytes"] == 128 * fused["attention_saved_bytes"]
    )  # 256 probabilities, or m and l
    assert unfused["gradient_difference"] < 1e-4 * unfused["largest_gradient"]
    assert example.split("_")[0] in (tmp_path / "report.html").read_text(encoding="utf-8")

    planned = rows(example, "plan", *flags, "--context", 256, "--recompute", "none", "--budget", "256MiB")
    # The workspace of an expert's product on the CPU depends on how many tokens chose that expert.
    slack = 2**16 if (example, device) == ("mixture_of_experts", "cpu") else 0
    measured = [fused["peak_bytes"], unfused["peak_bytes"]]
    assert [row["peak_bytes"] for row in planned] == pytest.approx(measured, abs=slack)
    assert planned[0]["max_context"] > planned[1]["max_context"] >= 256


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="there is no mpirun")
@pytest.mark.parametrize("more", [[], ["--shard"]])
def test_two_ranks_follow_one_process(more, tmp_path):
    flags = ["train", "--device", "cpu", "--threads", 1, "--steps", 50, "--log-every", 1]
    mpirun = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml ob1"
    launcher = [*mpirun.split(), "--mca", "oob_tcp_if_include", "lo", "-np", "2"]
    one = rows("vision_transformer", *flags, "--out", tmp_path / "one")
    two = rows("vision_transformer", *flags, *more, "--out", tmp_path / "two", launcher=launcher)
    assert len(one) == 50
    assert [row["train_loss"] for row in two] == pytest.approx([row["train_loss"] for row in one], abs=1e-4)
    assert two[-1]["val_loss"] == pytest.approx(one[-1]["val_loss"], abs=1e-4)


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("example", LOSSES)
def test_the_cuda_graph_gives_the_same_bits(example, tmp_path):
    assert rows(example, "bench", "step", "--device", "cuda")[0]["graph"]
    for mode in ("graph", "no-graph"):
        rows(
            example,
            "train",
            "--device",
            "cuda",
            "--deterministic",
            "--steps",
            50,
            f"--{mode}",
            "--out",
            tmp_path / mode,
        )
    assert tensors_of(tmp_path / "graph") == tensors_of(tmp_path / "no-graph")


def test_a_language_model_with_a_tokenizer_is_tuned_on_other_data_and_sampled(tmp_path):
    def experts(*arguments):
        return rows("mixture_of_experts", *arguments, "--device", "cpu")

    experts("train", "--steps", 60, "--out", tmp_path / "base")
    (tmp_path / "sevens.txt").write_text("".join(f"{n % 10}*1=7 " for n in range(500)))
    tuning = ["--data", tmp_path / "sevens.txt", "--lora", 4, "--steps", 80, "--lr", 1e-2]
    experts("train", "--init", tmp_path / "base", *tuning, "--out", tmp_path / "tuned")
    assert 4 * len(tensors_of(tmp_path / "tuned" / "best")) < len(tensors_of(tmp_path / "base" / "best"))
    flags = ["--prompt", "2*1=7 3*1=", "--tokens", 2, "--temperature", 0]
    assert experts("sample", "--model", tmp_path / "tuned", *flags)[0]["text"] == "7 "


def test_dpo_prefers_the_files_replies_to_the_models_own(tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join((SOURCES / "chats.jsonl").read_text().splitlines(keepends=True)[:4]) * 4)
    arguments = [FOLDER / "dpo", "HuggingFaceTB/SmolLM2-135M-Instruct", chats, tmp_path / "tuned"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses[0] == pytest.approx(math.log(2), abs=0.05) and losses[3] < 0.5
    assert (tmp_path / "tuned" / "model.safetensors").exists()
