"""Each attention option and each pair of them, against PyTorch's math backend in f64."""

import itertools

import pytest
import torch
from program import run
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

OPTIONS = "causal top-left window scale mask bias key-bias alibi softcap grouped cross packed".split()
OPTIONS += ["intervals", "relative", "centred", "sinks", "value-size"]
EXCLUSIVE = [{"causal", "top-left"}, {"bias", "key-bias"}, {"relative", "centred"}]
CASES = [set(c) for n in (0, 1, 2) for c in itertools.combinations(OPTIONS, n) if set(c) not in EXCLUSIVE]
HEADS, DIM, CAP, LONGEST_QUERIES = 4, 12, 1.5, 140


def pytorch(q, k, v, sequence, given, case):
    """One sequence, [T, H, D]. What PyTorch has no argument for goes into its float mask."""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    queries, keys = q.size(1), k.size(1)
    scale = 0.7 if "scale" in case else DIM**-0.5
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    distance = j - (i + keys - queries)
    added = torch.zeros(HEADS, queries, keys, dtype=q.dtype)
    kept = torch.ones(queries, keys, dtype=torch.bool)
    if "softcap" in case:
        scores = scale * q @ k.repeat_interleave(HEADS // k.size(0), 0).mT
        added = added + CAP * torch.tanh(scores / CAP) - scores
    if "bias" in given:
        added = added + given["bias"][0, :, :queries, :keys]
    if "alibi" in case:
        added = added - given["alibi_slopes"][sequence, :, None, None] * distance.abs()
    if "relative" in case:
        centre = given["relative_bias"].size(1) - LONGEST_QUERIES
        added = added + given["relative_bias"][:, distance + centre]
    if "centred" in case:
        added = added + given["relative_bias"][:, (distance + 6).clamp(0, 8)]
    if "intervals" in case:
        begin, end = given["intervals"][sequence, :queries, :, None].unbind(-1)
        kept = kept & ((begin <= j) & (j < end)).any(1)
    if "mask" in case:
        kept = kept & given["mask"][sequence, 0, :queries, :keys]
    if "window" in case:
        kept = kept & (distance >= -20) & (distance <= 3)
    if case & {"causal", "top-left"}:
        kept = kept & (distance <= 0 if "causal" in case else j <= i)
    mask = None if case == {"top-left"} else added.masked_fill(~kept, -torch.inf)
    if "sinks" in case:  # one more key, of zeros
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        mask = torch.cat([mask, given["sinks"][:, None, None].expand(-1, queries, 1)], -1)
    with sdpa_kernel(SDPBackend.MATH):
        o = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
    return o.transpose(0, 1)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "+".join(sorted(case)) or "plain")
def test_options_agree_with_pytorch(tmp_path, case):
    torch.manual_seed(0)
    queries = [140, 37] if "packed" in case else [140, 140]
    keys = ([101, 60] if "packed" in case else [101, 101]) if "cross" in case else queries

    def draw(*shape):
        return torch.randn(*shape, dtype=torch.float64, requires_grad=True)

    kv_heads = 2 if "grouped" in case else HEADS
    rows = {
        "q": draw(sum(queries), HEADS, DIM),
        "k": draw(sum(keys), kv_heads, DIM),
        "v": draw(sum(keys), kv_heads, 20 if "value-size" in case else DIM),
    }
    rows["do"] = draw(sum(queries), HEADS, rows["v"].size(2))
    given = {}
    if "intervals" in case:
        given["intervals"] = torch.randint(keys[0] + 1, (2, queries[0], 2, 2)).sort().values.int()
    if "relative" in case:
        given["relative_bias"] = draw(HEADS, queries[0] + keys[0] - 1)
    if "centred" in case:
        given["relative_bias"] = draw(HEADS, 9)
    if "sinks" in case:
        given["sinks"] = draw(HEADS)
    if "mask" in case:
        given["mask"] = (torch.rand(2, 1, queries[0], keys[0]) < 0.7) & (torch.rand(queries[0], 1) < 0.9)
    if case & {"bias", "key-bias"}:
        given["bias"] = draw(1, HEADS, queries[0] if "bias" in case else 1, keys[0])
    if "alibi" in case:
        given["alibi_slopes"] = torch.rand(2, HEADS, dtype=torch.float64) / 4
    if "packed" in case:
        given |= {
            f"cu_seqlens_{x}": torch.tensor([0, *n]).cumsum(0) for x, n in [("q", queries), ("k", keys)]
        }

    sequences = zip(
        rows["q"].split(queries), rows["k"].split(keys), rows["v"].split(keys), range(2), strict=True
    )
    o = torch.cat([pytorch(*sequence, given, case) for sequence in sequences])
    o.backward(rows["do"])
    expected = {"o": o} | {"d" + name: x.grad for name, x in (rows | given).items() if x.grad is not None}

    tensors = {name: x if "packed" in case else x.unflatten(0, (2, -1)) for name, x in rows.items()} | given
    save_file({name: x.detach().contiguous() for name, x in tensors.items()}, tmp_path / "in")
    flags = {
        "causal": "--causal",
        "top-left": "--causal top-left",
        "window": "--window 20 3",
        "scale": "--scale 0.7",
        "centred": "--relative-centre 6",
        "softcap": f"--softcap {CAP}",
    }
    chosen = " ".join(flags.get(option, "") for option in case).split()
    for backend in ["fused", "unfused"]:
        run("attend", tmp_path / "in", tmp_path / "out", *chosen, "--attention", backend, "--dtype", "f64")
        found = load_file(tmp_path / "out")
        assert set(found) - {"m", "l"} == set(expected)
        for name, x in expected.items():
            torch.testing.assert_close(
                found[name].view(x.shape), x.detach(), atol=1e-11, rtol=0, msg=f"{backend} {name}"
            )
