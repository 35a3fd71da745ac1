"""The pictures of lessons 1 to 5 and 9, which explain the algorithm."""

import math

from numbers_from import constant, find, lesson, table
from svg import BLUE, GREEN, GREY, ORANGE, PURPLE, Picture


def tape() -> Picture:
    numbers = {name: (float(value), float(grad)) for name, value, grad in table(lesson(1), "number")}
    picture = Picture("The tape of loss = tanh(w·x + b)·w", 300)
    places = {"w": (2, 70), "x": (2, 190), "b": (134, 190), "t1": (134, 110), "t2": (266, 110)}
    places |= {"t3": (398, 110), "loss": (530, 70)}
    ops = {"t1": "w·x", "t2": "t1 + b", "t3": "tanh(t2)", "loss": "t3·w"}
    for name, (x, y) in places.items():
        value, grad = numbers[name]
        picture.box(x, y, 100, 62, GREY if name in ops else GREEN, 0.1)
        picture.text(
            x + 50, y + 18, f"{name} = {ops[name]}" if name in ops else name, anchor="middle", bold=True
        )
        picture.text(x + 50, y + 37, f"{value:.3f}", BLUE, "middle")
        picture.text(x + 50, y + 54, f"d{name} = {grad:.3f}", ORANGE, "middle", 13)
    picture.arrow([(102, 120), (134, 132)])
    picture.arrow([(102, 200), (134, 156)])
    picture.arrow([(234, 141), (266, 141)])
    picture.arrow([(234, 200), (266, 160)])
    picture.arrow([(366, 141), (398, 141)])
    picture.arrow([(498, 132), (530, 120)])
    picture.arrow([(102, 84), (530, 84)])

    through_t1 = numbers["t1"][1] * numbers["x"][0]
    directly = numbers["loss"][1] * numbers["t3"][0]
    picture.text(0, 42, "Values flow along the arrows.", BLUE)
    picture.text(204, 42, "Gradients flow the opposite way.", ORANGE)
    picture.text(316, 77, f"w receives dloss·t3 = {directly:.3f} back along this arrow", ORANGE, "middle", 13)
    picture.text(290, 215, f"w also receives dt1·x = {through_t1:.3f} from t1.", ORANGE)
    picture.text(290, 235, f"So dw = {directly:.3f} + {through_t1:.3f} = {numbers['w'][1]:.3f}.", ORANGE)
    picture.legend(285, {"inputs": GREEN, "results of ops, each with a node on the tape": GREY}, 0.4)
    return picture


def sizes() -> Picture:
    printed = lesson(2)
    tokens, head_size = constant("T", printed), constant("D", printed)
    size = {name: find(rf"\b{name} ([\d.]+ \w+)", printed) for name in ["Q", "S", "P"]}
    picture = Picture(f"One head, to scale: T = {tokens:,} and D = {head_size}", 324)
    side, top = 192, 84
    thin = side * head_size / tokens

    for x, name in [(20, "Q"), (546, "V"), (606, "O")]:
        picture.box(x, top, thin, side, BLUE, 1, edge=0)
        picture.text(x + 1, top + side + 20, f"{name}\n{size['Q'].replace('.0', '')}", BLUE, "middle")
    picture.box(56, top - 14, side, thin, BLUE, 1, edge=0)
    picture.text(56 + side / 2, top - 22, f"Kᵀ, {size['Q'].replace('.0', '')}", BLUE, "middle")
    for x, name, formula in [(56, "S", "Q Kᵀ / √D"), (320, "P", "softmax(S)")]:
        picture.box(x, top, side, side, ORANGE, 0.25)
        picture.text(x + side / 2, top + side / 2, f"{name} = {formula}", ORANGE, "middle", 16, bold=True)
        picture.text(
            x + side / 2, top + side + 20, f"{name}\n{size[name].replace('.0', '')}", ORANGE, "middle"
        )
    picture.arrow([(260, top + side / 2), (308, top + side / 2)])
    picture.text(529, top + side / 2 + 5, "×", anchor="middle", size=16)
    picture.text(577, top + side / 2 + 5, "=", anchor="middle", size=16)
    return picture


def online_softmax() -> Picture:
    rows = [[float(cell) for cell in row] for row in table(lesson(3), "score")]
    scores = [row[0] for row in rows]
    picture = Picture("The terms of l, as tiles of two keys arrive", 380)
    picture.text(0, 40, "Each bar is one key's exp(score − m), and l is the sum of the bars.")
    base, unit, pitch = 200, 100, 33
    old_m, old_l = -math.inf, 0.0
    for tile, (_, _, m, total, *_) in enumerate(rows[1::2]):
        left, seen = 216 * tile + 2, 2 * tile + 2
        picture.text(left, 72, f"After tile {tile + 1}: m = {m:.0f}", bold=True)
        picture.line([(left, base), (left + 6 * pitch, base)])
        for key, score in enumerate(scores[:seen]):
            x, term, is_new = left + key * pitch, math.exp(score - m), key >= seen - 2
            colour = GREEN if is_new else BLUE
            if not is_new and m > old_m:
                top = base - unit * math.exp(score - old_m)
                picture.line([(x + 2, base), (x + 2, top), (x + 31, top), (x + 31, base)], BLUE, dashed=True)
            picture.box(x + 4, base - unit * term, 25, unit * term, colour, 0.75, edge=0)
            picture.text(x + 16.5, base - unit * term - 3, f"{term:.2f}", colour, "middle", 12)
            picture.text(x + 16.5, base + 15, f"{score:.0f}", anchor="middle", size=12)
        shrink = math.exp(old_m - m)
        if tile == 0:
            story = "The first tile sets m."
        elif m > old_m:
            story = f"m rises by {m - old_m:.0f}, so the old terms\nare all multiplied by {shrink:.3f}."
        else:
            story = "No score exceeds m, so\nthe old terms stay as they are."
        picture.text(left, 244, story)
        kept = f"{old_l:.3f} × {shrink:.3g} + " if tile else ""
        added = f"{total - old_l * shrink:.3f}"
        picture.text(left, 290, f"l = {kept}{added}" + (f"\n= {total:.3f}" if tile else ""), bold=True)
        old_m, old_l = m, total
    picture.legend(340, {"the new tile": GREEN, "earlier tiles (dashed: before they shrank)": BLUE})
    picture.text(0, 364, "The scores are under the bars. The algorithm keeps only the sum, and not the bars.")
    return picture


def loop_orders() -> Picture:
    printed, size = lesson(4), 128
    count, cell = constant("T", printed) // size, 27
    picture = Picture(
        f"The order in which the tiles of S are computed (T = {count * size:,}, n = {size})", 490
    )
    for left, outer, inner, stays, passes_by in [
        (
            24,
            "keys",
            "queries",
            "one tile of K and V",
            "Every tile of Q, O, m and l is loaded,\nand O, m and l are stored again.",
        ),
        (
            354,
            "queries",
            "keys",
            "one tile of Q, u, m and l",
            "Every tile of K and V is loaded, and\nnothing is stored until the sweep ends.",
        ),
    ]:
        top = 100
        picture.text(left - 22, 50, f"{outer.capitalize()} outside", size=16, bold=True)
        for outer_index in range(count):
            for inner_index in range(count):
                row, column = (inner_index, outer_index) if outer == "keys" else (outer_index, inner_index)
                x, y, is_current = left + column * cell, top + row * cell, outer_index == 2
                picture.box(x, y, cell, cell, BLUE if is_current else GREY, 0.14 * (outer_index <= 2), 0.5)
                order = str(outer_index * count + inner_index + 1)
                picture.text(x + cell / 2, y + 18, order, BLUE if is_current else GREY, "middle", 12)
        for index in range(count):
            colours = {outer: BLUE if index == 2 else GREY, inner: ORANGE}
            picture.box(left + index * cell + 1, top - 16, cell - 2, 10, colours["keys"], 0.7, 0)
            picture.box(left - 16, top + index * cell + 1, 10, cell - 2, colours["queries"], 0.7, 0)
        picture.text(left, top - 22, "tiles of keys", size=13)
        picture.text(left - 22, top + count * cell + 16, "↑ tiles of queries", size=13)
        picture.text(left - 22, 358, f"During the blue sweep, SRAM keeps\n{stays}.", BLUE)
        picture.text(left - 22, 398, passes_by, ORANGE)
        traffic = find(rf"^{outer} outside +{size} +\d+ +\d+ +(.+)", printed)
        picture.text(left - 22, 442, f"{traffic} moved in all", bold=True)
    unfused = find(rf"^unfused +{size} +\d+ +\d+ +(.+)", printed)
    picture.text(
        0, 476, f"Grey squares are finished. With the same tiles, unfused attention moves {unfused}."
    )
    return picture


def backward_sums() -> Picture:
    picture = Picture("Backward sums along rows for a query, and down columns for a key", 380)
    query, key, wide, high, top = 1, 3, 38, 32, 92
    for left, name, row_sum, column_sum in [
        (22, "P", "Δ₁\n= Σₜ P₁ₜ dP₁ₜ", "dv₃ = Σᵢ Pᵢ₃ doᵢ"),
        (344, "dS", "dq₁\n= c Σⱼ dS₁ⱼ kⱼ", "dk₃ = c Σᵢ dSᵢ₃ qᵢ"),
    ]:
        values = [
            [float(cell) for cell in row]
            for row in table(lesson(5).replace("\ndS\n", "\n\ndS\n"), f"{name}$")
        ]
        rows, columns = len(values), len(values[0])
        picture.text(left, 54, name, size=16, bold=True)

        for i, row in enumerate(values):
            picture.text(left - 12, top + i * high + 21, str(i), anchor="middle", size=12)
            for j, value in enumerate(row):
                x, y = left + j * wide, top + i * high
                picture.box(x, y, wide, high, GREY, 0, 0.5)
                picture.text(x + wide / 2, y + 21, f"{value:.2f}".replace("-", "−"), anchor="middle", size=12)
        for j in range(columns):
            picture.text(left + (j + 0.5) * wide, top - 8, str(j), anchor="middle", size=12)
        right, bottom = left + columns * wide, top + rows * high
        x, y = left + key * wide + wide // 2, top + query * high + high // 2
        picture.box(left, top + query * high, columns * wide, high, GREEN, 0.1, 2.5)
        picture.box(left + key * wide, top, wide, rows * high, PURPLE, 0.1, 2.5)
        picture.arrow([(right, y), (right + 22, y)], GREEN)
        picture.text(right + 26, y + 5, row_sum.split("\n")[0], GREEN, size=16, bold=True)
        picture.arrow([(x, bottom), (x, bottom + 24)], PURPLE)
        picture.text(x, bottom + 44, column_sum, PURPLE, "middle", 16)
        picture.text(right + 56, 54, row_sum.replace("\n", " "), GREEN, "end", 16)
        picture.line([(right + 38, 62), (right + 38, y - 12)], GREEN, dashed=True)
    picture.text(0, 304, "Each row is a query i, and each column is a key j.")
    picture.text(
        0, 330, "With queries outside, one sweep covers whole rows, and so completes their dq.", GREEN
    )
    picture.text(
        0, 350, "With keys outside, one sweep covers whole columns, and so completes their dk and dv.", PURPLE
    )
    picture.text(0, 370, "Δ needs no sweep, because equation (5) finds it from o.")
    return picture


def patterns() -> Picture:
    names, rows = find(r"^query(.*)", lesson(9)).split(), table(lesson(9), "query")
    picture = Picture("The tiles of four patterns, with queries down and keys across", 232)
    styles = {"#": (BLUE, 0.75), "+": (ORANGE, 0.75), ".": (GREY, 0.08)}
    for index, name in enumerate(names):
        left = 1 + 162 * index
        picture.text(left + 72, 46, name, anchor="middle", bold=True)
        for y, row in enumerate(rows):
            for x, symbol in enumerate(row[1 + index]):
                picture.box(left + 18 * x, 54 + 18 * y, 16.5, 16.5, *styles[symbol], edge=0)
    picture.legend(222, {"whole: computed with no mask": BLUE, "partial: computed and masked": ORANGE})
    picture.text(440, 222, "The rest are skipped.", size=13)
    return picture
