#!/usr/bin/env python3
"""Draws the lessons' pictures from what their programs print, into this folder or the one that is given.

It needs no GPU. One picture shows an H100's measurements, from flash3-timeline.csv, which is
the output of bench/flash3_timeline.cu.
"""

import sys
from pathlib import Path

import algorithm
import gpu

PICTURES = [
    algorithm.tape,
    algorithm.sizes,
    algorithm.online_softmax,
    algorithm.loop_orders,
    algorithm.backward_sums,
    gpu.blocks_warps_lanes,
    gpu.producer_and_consumers,
    gpu.live_bytes,
    gpu.step_times,
    algorithm.patterns,
]

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for draw in PICTURES:
        (folder / f"{draw.__name__.replace('_', '-')}.svg").write_text(str(draw()), encoding="utf-8")
