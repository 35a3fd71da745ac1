import json
import shutil

import pytest
from program import ROOT, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    out = tmp_path / "run"
    flags = "--layers 1 --width 32 --context 16 --steps 200 --eval-every 100"
    run("train", "--data", ROOT / "README.md", "--out", out, *flags.split(), "--stop-at", 50)
    shutil.copy(out / "model.safetensors", tmp_path)
    run("train", "--out", out, "--resume", "--stop-at", 150)
    shutil.copy(tmp_path / "model.safetensors", out)  # as if it had crashed before the second checkpoint
    run("train", "--out", out, "--resume")

    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, *range(10, 201, 10)]
    events = EventAccumulator(str(out), purge_orphaned_data=False).Reload()
    for tag in ["train_loss", "val_loss", "learning_rate", "gradient_norm", "tokens_per_s", "peak_bytes"]:
        expected = [(row["step"], pytest.approx(row[tag])) for row in rows if row[tag] is not None]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
