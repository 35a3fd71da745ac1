#!/usr/bin/env python3
"""Times attention, forward and backward, through examples/pytorch and as Flashtape's own call, on the GPU.

PYTHONPATH=build-pytorch:examples/pytorch bench/pytorch_example.py [--program PATH] [--seq 4096]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from fused_attention import attention
from versus import HERE, Row, print_table, rows_of


def step_ms(function: Callable[..., torch.Tensor], shape: Row, heads_first: bool) -> float:
    """As `bench attention` times: a second of warming up, and the median of 7 bursts of 20 calls."""
    sizes = [shape[name] for name in ("batch", "seq", "heads", "dim")]
    tensors = [torch.randn(sizes, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in range(4)]
    *inputs, d_o = [(x.contiguous() if heads_first else x).requires_grad_() for x in tensors]

    def burst() -> float:
        start = time.perf_counter()
        for _ in range(20):
            torch.autograd.grad(function(*inputs, is_causal=shape["causal"]), inputs, d_o)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / 20

    warm = time.perf_counter() + 1
    while time.perf_counter() < warm:
        burst()
    return statistics.median(burst() for _ in range(7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--program", default=HERE.parent / "build" / "flashtape")
    parser.add_argument("--seq", default="4096")
    given, others = parser.parse_known_args()
    lines = [["D", "Mask", "Own call, ms", "Example", "Example, heads first", "PyTorch's attention"]]
    theirs = torch.nn.functional.scaled_dot_product_attention
    for row in rows_of(given.program, "bench", "attention", "--seq", given.seq, "--json", *others):
        own = row["fwd_ms"] + row["bwd_ms"]
        with torch.cuda.stream(torch.cuda.Stream()):
            times = step_ms(attention, row, False), step_ms(attention, row, True), step_ms(theirs, row, False)
        cells = [f"{ms:.3f} ({ms / own:.3f}×)" for ms in times]
        lines.append([str(row["dim"]), "causal" if row["causal"] else "none", f"{own:.3f}", *cells])
    print_table(lines)


if __name__ == "__main__":
    main()
