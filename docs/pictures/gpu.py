"""The pictures of lessons 6 and 8, which explain the GPU and a whole training step."""

import csv
from pathlib import Path

from numbers_from import ROOT, constant, lesson, table
from svg import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Picture, Point

H100_PROCESSORS = 132


def blocks_warps_lanes() -> Picture:
    source = (ROOT / "examples" / "6_gpu_ladder.cuh").read_text()
    blocks = constant("B", source) * constant("H", source)
    warps, lanes = constant("kWarps", source), constant("kLanes", source)
    picture = Picture("How flash1 divides its work", 450)

    picture.text(0, 48, f"The grid has {blocks} blocks, one for each head of each sequence.", bold=True)
    for index in range(H100_PROCESSORS):
        colour, is_busy = (BLUE if index < blocks else GREY), index < blocks
        picture.box(2 + 19 * (index // 4), 60 + 19 * (3 - index % 4), 16, 16, colour, 0.6 * is_busy, 0.7)
    idle = H100_PROCESSORS - blocks
    picture.text(
        626,
        152,
        f"Each square is one of an H100's {H100_PROCESSORS} processors; {idle} have no block.",
        anchor="end",
        size=13,
    )

    top, wide, high, left = 218, 11, 11, 66
    picture.line([(2, 134), (2, 170)], BLUE, dashed=True)
    picture.line([(18, 134), (110, 170)], BLUE, dashed=True)
    picture.box(2, 170, 634, 274, BLUE, 0.04)
    picture.text(
        12,
        190,
        f"One block has {warps} warps of {lanes} lanes, and each square below is a thread.",
        bold=True,
    )
    picture.text(left, top - 7, "lane 0", size=12)
    picture.text(left + lanes * wide, top - 7, f"lane {lanes - 1}", anchor="end", size=12)
    picture.text(left - 6, top + 10, "warp 0", anchor="end", size=12)
    picture.text(left - 6, top + warps * high - 1, f"warp {warps - 1}", anchor="end", size=12)
    for warp in range(warps):
        picture.box(left, top + warp * high, lanes * wide, high, GREY, 0, 0.5)
    for lane in range(lanes):
        picture.box(left + lane * wide, top, wide, warps * high, GREY, 0, 0.3)
    picture.box(left, top + 3 * high, lanes * wide, high, GREEN, 0.45, 1.5)
    picture.box(left + 24 * wide, top, wide, warps * high, PURPLE, 0.45, 1.5)
    picture.text(430, top + 30, "A warp takes one query.\nIts lanes find the row's m\nand l together.", GREEN)
    picture.text(
        430, top + 110, "A lane takes one key, so\neach thread computes one\nscore of the tile.", PURPLE
    )
    picture.box(left, 404, lanes * wide, 28, ORANGE, 0.2)
    picture.text(
        left + lanes * wide / 2, 423, "shared memory: q_tile, k_tile, v_tile and p_tile", ORANGE, "middle"
    )
    picture.text(430, 423, "All of the warps can read it.", ORANGE)
    return picture


def producer_and_consumers() -> Picture:
    """From a run of bench/flash3_timeline.cu on an H100."""
    with (Path(__file__).parent / "flash3-timeline.csv").open() as file:
        cycle = {
            (row["warpgroup"], int(row["step"]), row["event"]): int(row["cycle"])
            for row in csv.DictReader(file)
        }
    first = min(step for _, step, _ in cycle) + 1
    steps = range(first, first + 3)
    start, end = cycle["consumer0", first, "start_products"], cycle["consumer1", steps.stop, "wait"]
    picture = Picture("Three tiles of keys in one block of flash3, measured on an H100", 330)

    def x_at(time: int) -> float:
        return 92 + 526 * (time - start) / (end - start)

    for time in range(0, end - start, 2000):
        picture.line([(x_at(start + time), 44), (x_at(start + time), 240)], width=0.4)
        picture.text(x_at(start + time), 256, f"{time:,}", anchor="middle", size=12)
    picture.text(362, 276, "clock cycles", anchor="middle", size=13)

    picture.text(0, 76, "producer", bold=True)
    for (_, step, event), time in cycle.items():
        if event.startswith("load") and start <= time <= end:
            y, name = (50, f"K{step - first + 1}") if event == "load_k" else (74, f"V{step - first}")
            picture.box(x_at(time), y, 3, 20, GREEN, 1, edge=0)
            picture.text(x_at(time) + 6, y + 15, name, GREEN, size=13)

    for number, y in enumerate([112, 178]):
        group = f"consumer{number}"
        picture.text(0, y + 30, f"consumer {number}", bold=True)
        for step in steps:
            tile = step - first + 1
            times = (
                cycle[group, step, "start_products"],
                cycle[group, step, "have_output"],
                cycle[group, step + 1, "wait"],
            )
            begun, multiplied, finished = map(x_at, times)
            for left, right, colour, label in [
                (begun, multiplied, BLUE, f"Q K{tile}ᵀ\nP{tile - 1} V{tile - 1}"),
                (multiplied, finished, ORANGE, f"softmax\nfor P{tile}"),
            ]:
                picture.box(left, y, right - left, 50, colour, 0.2)
                picture.text((left + right) / 2, y + 22, label, colour, "middle", 13)
    picture.legend(
        300,
        {
            "starts to load a tile": GREEN,
            "products, on the tensor cores": BLUE,
            "softmax, on other units": ORANGE,
        },
    )
    picture.text(
        0,
        322,
        "Where two blue boxes overlap, the later products wait for the earlier ones to finish.",
        size=13,
    )
    return picture


def live_bytes() -> Picture:
    roles = {
        "weights and master copies": GREY,
        "gradients": RED,
        "optimiser's state": GREEN,
        "saved": PURPLE,
        "temporary": ORANGE,
    }
    ops = table(lesson(8, "--ops"), "entry")
    picture = Picture("The memory in use after each op of a training step", 370)
    bottom, per_gibibyte = 290, 20

    def y_at(count: float) -> float:
        return bottom - per_gibibyte * count / 2**30

    for gibibytes in range(0, 12, 2):
        picture.line([(50, y_at(gibibytes * 2**30)), (638, y_at(gibibytes * 2**30))], width=0.4)
        picture.text(44, y_at(gibibytes * 2**30) + 4, f"{gibibytes} GiB", anchor="end", size=12)
    for left, entry in [(54, "gpt2"), (358, "speedrun")]:
        rows = [row for row in ops if row[0] == entry]
        wide = 280 / len(rows)
        below: list[Point] = [(left, bottom), (left + 280, bottom)]
        for role, colour in enumerate(roles.values()):
            heights = [y_at(sum(map(int, row[3 : 4 + role]))) for row in rows]
            above = [(left + wide * (op + 0.5), y) for op, y in enumerate(heights)]
            picture.area(above + below[::-1], colour, 0.75)
            below = above
        turn = left + wide * [row[1] for row in rows].index("backward")
        picture.line([(turn, 58), (turn, bottom + 18)], dashed=True)
        picture.text(turn, 50, entry, anchor="middle", bold=True)
        picture.text(turn - 8, bottom + 16, "forward", anchor="end", size=13)
        picture.text(turn + 8, bottom + 16, "backward, then update", size=13)
        picture.text(left + 140, bottom + 36, f"{len(rows)} ops, in order", anchor="middle", size=13)
    picture.legend(358, roles)
    return picture


def step_times() -> Picture:
    (*parts, _), *rows = table(lesson(8), "Floors")
    tokens = {row[0]: int(row[2]) for row in table(lesson(8), " +parameters")}
    colours = dict(zip(parts, [BLUE, ORANGE, PURPLE, GREEN, GREY], strict=True))
    picture = Picture("An H100's least time for a million tokens of training", 230)
    for index, (entry, *times) in enumerate(rows):
        *seconds, total = (float(ms) * 1000 / tokens[entry] for ms in times)
        x, y = 86.0, 42 + 38 * index
        picture.text(78, y + 18, entry, anchor="end")
        for part, colour in zip(seconds, colours.values(), strict=True):
            picture.box(x, y, 620 * part, 26, colour, 0.75, edge=0)
            x += 620 * part
        picture.text(x + 6, y + 18, f"{total:.2f} s", bold=True)
    picture.legend(216, colours)
    return picture
