"""Flashtape's fused attention as a PyTorch function, on PyTorch's tensors and PyTorch's current stream.

cmake -S examples/pytorch -B build-pytorch -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-pytorch
PYTHONPATH=build-pytorch python3 examples/pytorch/fused_attention.py
"""

from collections.abc import Callable
from typing import Any

import flashtape_attention
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack


def call(function: Callable[..., Any], causal: bool, *tensors: Tensor) -> list[Tensor]:
    if tensors[0].is_cuda:
        flashtape_attention.set_stream(torch.cuda.current_stream().cuda_stream)
    capsules = [to_dlpack(x.resolve_neg()) for x in tensors]  # DLPack would drop a pending negation.
    return [from_dlpack(result) for result in function(causal, *capsules)]


class FusedAttention(torch.autograd.Function):
    """Its tensors are [batch, length, heads, head size], and its errors show them so."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        o, row_max, row_sum = call(flashtape_attention.forward, causal, q, k, v)
        context.save_for_backward(q, k, v, o, row_max, row_sum)
        context.causal = causal
        return o

    @staticmethod
    def backward(context: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("fused attention has no second derivative")
        return *call(flashtape_attention.backward, context.causal, *context.saved_tensors, d_o), None


def attention(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False) -> Tensor:
    """As scaled_dot_product_attention, whose tensors are [batch, heads, length, head size]."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    o: Tensor = FusedAttention.apply(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal)
    return o.transpose(1, 2)


if __name__ == "__main__":
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    q, k, v = (torch.randn(2, 8, 1024, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3))
    d_o = torch.randn_like(q)
    functions = (attention, torch.nn.functional.scaled_dot_product_attention)
    outputs = [function(q, k, v, is_causal=True) for function in functions]
    results = [(o, *torch.autograd.grad(o, (q, k, v), d_o)) for o in outputs]
    print(f"Relative differences from PyTorch's attention, in {dtype} on {device}:")
    for name, ours, theirs in zip(("o", "dq", "dk", "dv"), *results, strict=True):
        print(f"  {name:2} {(ours - theirs).norm() / theirs.norm():.1e}")
