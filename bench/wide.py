#!/usr/bin/env python3
"""The cases of wide.cpp in PyTorch, eager and compiled. One JSON object per line.

wide.py ops | models | generate
wide.py masks MASKS.safetensors     times FlexAttention, and writes each pattern as a dense mask for wide.cpp
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

GPU = torch.cuda.is_available()
DTYPE, N = (torch.bfloat16, 16384) if GPU else (torch.float32, 512)
torch.set_default_device(DEVICE := "cuda" if GPU else "cpu")
torch._dynamo.config.recompile_limit = 100
synchronize = torch.cuda.synchronize if GPU else lambda: None


def median_ms(work: Callable[[], object], burst: int = 5) -> float:
    times = []
    for _ in range(7):
        synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            work()
        synchronize()
        times.append((time.perf_counter() - start) * 1e3 / burst)
    return round(statistics.median(times[2:]), 4)


def both_ways(
    name: str, shapes: list[tuple[int, ...]], op: Callable[..., Tensor], modes: str = "eager"
) -> None:
    inputs = [torch.randn(shape, dtype=DTYPE, requires_grad=True) for shape in shapes]
    row: dict[str, object] = {"case": name}
    for mode in modes.split():
        run = torch.compile(op, dynamic=False) if mode == "compiled" else op
        gradient = torch.randn_like(run(*inputs))
        row[mode] = median_ms(lambda: torch.autograd.grad(run(*inputs), inputs, gradient))
    print(json.dumps(row), flush=True)


def ops() -> None:
    rows, few, targets = torch.randint(N, (N,)), torch.randint(16, (N,)), torch.randint(50304, (N // 4,))
    cube, each, both = (N // 256, 256, 1024), (N // 256, 1, 1024), "eager compiled" if GPU else "eager"
    both_ways("x*sigmoid(1.7x)", [(N, 4096)], lambda x: x * torch.sigmoid(1.702 * x), both)
    both_ways("x*(1+scale)+shift", [cube, each, each], lambda x, a, b: x * (1 + a) + b, both)
    both_ways(
        "rms norm from ops",
        [(N, 1024), (1024,)],
        lambda x, w: x / ((x * x).mean(-1, True) + 1e-5).sqrt() * w,
        both,
    )
    both_ways("where", [(N, 4096)], lambda x: torch.where(x > 0, x, 0.1 * x), both)
    both_ways(
        "layer_norm 4096", [(N, 4096), (4096,), (4096,)], lambda x, w, b: F.layer_norm(x, (4096,), w, b)
    )
    both_ways("softmax rows of 64", [(N * 16, 64)], lambda x: x.softmax(-1))
    both_ways("softmax dim 1", [cube], lambda x: x.softmax(1))
    both_ways("log_softmax 50304", [(N // 4, 50304)], lambda x: x.log_softmax(-1))
    both_ways("loss per token", [(N // 4, 50304)], lambda x: F.cross_entropy(x, targets, reduction="none"))
    both_ways("mean dim 1", [cube], lambda x: x.mean(1))
    both_ways("max dim 1", [cube], lambda x: x.max(1).values)
    both_ways("transpose", [(N, 4096)], lambda x: x.T.contiguous())
    both_ways("concat", [(N, 1024), (N, 1024)], lambda a, b: torch.cat([a, b], 1))
    both_ways("split and multiply", [(N, 4096)], lambda x: torch.mul(*x.split(2048, 1)))
    both_ways("topk 8 of 128", [(N, 128)], lambda x: x.topk(8).values)
    both_ways("topk 64 of 50304", [(N // 16, 50304)], lambda x: x.topk(64).values)
    both_ways("topk a quarter", [(N,)], lambda x: x.topk(N // 4).values)
    both_ways("index_select", [(N, 1024)], lambda x: x.index_select(0, rows))
    both_ways("index_add", [(N, 1024), (N, 1024)], lambda x, y: x.index_add(0, rows, y))
    both_ways("embedding of 16 rows", [(16, 1024)], lambda x: F.embedding(few, x))
    both_ways("batched matmul", [(N // 256, 256, 256)] * 2, torch.matmul)


def masks() -> None:
    length = 8192 if GPU else 512
    half, side = length // 2, 128 if GPU else 32
    chosen = (
        torch.rand(length // 128, length // 128, generator=torch.Generator(DEVICE).manual_seed(0)) < 0.2
    ).fill_diagonal_(True)
    patterns = {
        "prefix": lambda b, h, i, j: (j <= i) | (j < length // 8),
        "window and first keys": lambda b, h, i, j: (j <= i) & ((i - j < length // 16) | (j < 4)),
        "2-D neighbourhood": lambda b, h, i, j: ((i // side - j // side).abs() <= 6)
        & ((i % side - j % side).abs() <= 6),
        "chosen blocks": lambda b, h, i, j: chosen[i // 128, j // 128],
        "block diffusion": lambda b, h, i, j: torch.where(
            j < half, i // 32 == j // 32, (j - half) // 32 < (i % half) // 32 + (i >= half).int()
        ),
    }
    save_file(
        {name: create_mask(f, 1, 1, length, length)[0, 0].contiguous() for name, f in patterns.items()},
        sys.argv[2],
    )
    for name, pattern in patterns.items() if GPU else []:
        blocks = create_block_mask(pattern, None, None, length, length)
        for dim in (64, 128):
            both_ways(
                f"{name} D{dim}",
                [(N // length, 2048 // dim, length, dim)] * 3,
                lambda q, k, v: flex_attention(q, k, v, block_mask=blocks),
                "compiled",
            )
    if GPU:
        both_ways(
            "learned relative bias D64",
            [(8, 32, 2048, 64)] * 3 + [(32, 4096)],
            lambda q, k, v, table: flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, i - j + 2047]),
            "compiled",
        )


class Block(nn.Module):
    def __init__(self, kind: str, width: int, heads: int) -> None:
        super().__init__()
        self.kind, self.heads = kind, heads
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        if kind == "experts":
            self.router = nn.Linear(width, 8, bias=False)
            self.up, self.down = (
                nn.Parameter(0.02 * torch.randn(8, a * width, b * width)) for a, b in ((1, 2), (2, 1))
            )
        else:
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        if kind == "diffusion":
            self.modulation = nn.Linear(width, 6 * width)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def experts(self, x: Tensor) -> Tensor:
        """Two of eight, with no token dropped, by grouped products."""
        tokens = x.flatten(0, 1)
        scores, best = self.router(tokens).topk(2)
        expert, order = best.flatten().sort()
        ends = torch.searchsorted(expert, torch.arange(8), right=True).int()
        hidden = F.gelu(
            torch._grouped_mm(tokens[order // 2].to(DTYPE), self.up.to(DTYPE), ends), approximate="tanh"
        )
        results = (
            torch._grouped_mm(hidden, self.down.to(DTYPE), ends) * scores.softmax(-1).flatten()[order, None]
        )
        return torch.zeros_like(tokens).index_add(0, order // 2, results.to(tokens.dtype)).view_as(x)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        if self.kind == "diffusion":
            m = self.modulation(condition).chunk(6, 2)
            x = x + m[2] * self.attend(self.first(x) * (1 + m[0]) + m[1])
            return x + m[5] * self.mlp(self.second(x) * (1 + m[3]) + m[4])
        x = x + self.attend(self.first(x))
        return x + (self.experts if self.kind == "experts" else self.mlp)(self.second(x))


def model(kind: str, batch: int, length: int, width: int, heads: int, layers: int) -> None:
    blocks = nn.ModuleList(Block(kind, width, heads) for _ in range(layers))
    optimizer = torch.optim.AdamW(blocks.parameters(), 1e-4, fused=True)
    given, condition = (
        torch.randn(batch, length, width, dtype=DTYPE),
        torch.randn(batch, 1, width, dtype=DTYPE),
    )

    def step() -> None:
        with torch.autocast(DEVICE, DTYPE, enabled=GPU):
            x = given
            for block in blocks:
                x = block(x, condition)
            loss = F.mse_loss(x, given)
        loss.backward()
        nn.utils.clip_grad_norm_(blocks.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if GPU else SDPBackend.FLASH_ATTENTION):
        row = {"case": kind, "eager": median_ms(step, 1)}
        if GPU and kind != "experts":  # PyTorch 2.11 fails to compile that one
            for block in blocks:
                block.compile(dynamic=False)
            row["compiled"] = median_ms(step, 1)
    print(json.dumps(row), flush=True)


def models() -> None:
    model("vision", 128 if GPU else 2, 197, 768, 12, 12 if GPU else 2)
    model("diffusion", 64 if GPU else 2, 256, 1152, 16, 8 if GPU else 1)
    model("experts", 16 if GPU else 1, 1024 if GPU else 512, 768, 12, 2)


def generate() -> None:
    """transformers, with the prompts padded on the left."""
    from hf_peer import make_model, median_seconds

    gpt = make_model("smollm2-135m", DTYPE).eval()
    for count in (32, 256, 1024) if GPU else (8,):
        lengths = 32 + torch.arange(count) * 37 % 256
        mask = torch.arange(int(lengths.max())).flip(0) < lengths[:, None]
        ids = torch.randint(1000, mask.shape)
        for new in (1, 128):
            options = {
                "min_new_tokens": new,
                "max_new_tokens": new,
                "do_sample": True,
                "top_k": 0,
                "pad_token_id": 0,
            }
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]):
                seconds = median_seconds(
                    lambda: gpt.generate(ids, attention_mask=mask, **options), int(new == 1), 1
                )
            print(
                json.dumps({"case": f"{count} prompts, {new} new", "eager": round(seconds * 1e3, 2)}),
                flush=True,
            )


if __name__ == "__main__":
    {"ops": ops, "masks": masks, "models": models, "generate": generate}[sys.argv[1]]()
