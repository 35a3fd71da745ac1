"""Runs a model's folder in Flashtape and in transformers."""

import json
import subprocess

import torch
from program import PROGRAM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def theirs(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model.eval()


def ours(folder, scratch, dtype="f32", **tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, scratch / "in")
    subprocess.run(
        [PROGRAM.with_name("flashtape_parity"), folder, scratch / "in", scratch / "out", dtype], check=True
    )
    return load_file(scratch / "out")


def largest_difference(a, b):
    assert a.shape == b.shape
    difference = (a - b).abs().max().item()
    print(f"largest difference {difference:.2g}")
    return difference


def adamw_losses(model, batches):
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() == 2) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.99), fused=True)
    losses = []
    for batch in batches:
        loss = torch.nn.functional.cross_entropy(
            model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def edit_json(path, change, without=()):
    edited = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: value for key, value in edited.items() if key not in without}))
