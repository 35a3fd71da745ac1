#!/usr/bin/env python3
"""Saves the q, k and v that a trained model's attention gets, for `flashtape bench attention --in`.

    trained_qkv.py HuggingFaceTB/SmolLM2-135M TEXT OUT.safetensors [--seq 4096] [--layers 5 15 25]

The model reads the start of the text. Each of the layers becomes one sequence of the batch.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AttentionInterface, AutoModel, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("out")
    parser.add_argument("--seq", type=int, default=4096)
    parser.add_argument("--layers", type=int, nargs="+", help="default: all")
    args = parser.parse_args()

    seen: dict[str, list[Tensor]] = {"q": [], "k": [], "v": []}

    def watch(layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        if args.layers is None or layer.layer_idx in args.layers:
            for name, x in zip("qkv", (q, k, v), strict=True):
                seen[name].append(x.transpose(1, 2).bfloat16())
        return AttentionInterface()["sdpa"](layer, q, k, v, *rest, **options)

    AttentionInterface.register("watched", watch)
    model = AutoModel.from_pretrained(args.model, attn_implementation="watched", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(
        args.text.read_text(), truncation=True, max_length=args.seq, return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        model(ids, use_cache=False)
    save_file({name: torch.cat(parts).contiguous() for name, parts in seen.items()}, args.out)


if __name__ == "__main__":
    main()
