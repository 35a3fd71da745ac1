"""A few SVG shapes. A picture has no background, so its colours are mid tones that show on any page."""

import re
from html import escape

GREY, BLUE, ORANGE, GREEN, PURPLE, RED = "#757d87", "#2f81f7", "#d9730d", "#26a05e", "#a068e8", "#e5484d"
WIDTH = 640
ITALIC_L = (
    "<tspan font-family='serif' font-style='italic' font-size='115%'>l</tspan>"  # A plain l looks like I.
)

Point = tuple[float, float]


class Picture:
    def __init__(self, title: str, height: int) -> None:
        self.title, self.height = title, height
        self.parts: list[str] = []
        self.text(0, 18, title, size=17, bold=True)

    def text(
        self,
        x: float,
        y: float,
        words: str,
        colour: str = GREY,
        anchor: str = "start",
        size: int = 14,
        bold: bool = False,
    ) -> None:
        """Each newline in `words` starts a line below."""
        weight = " font-weight='600'" if bold else ""
        for number, line in enumerate(words.split("\n")):
            marked = re.sub(r"\bl\b", ITALIC_L, escape(line))
            self.parts.append(
                f"<text x='{x:.1f}' y='{y + number * (size + 4):.1f}' fill='{colour}' text-anchor='{anchor}' "
                f"font-size='{size}'{weight}>{marked}</text>"
            )

    def box(
        self, x: float, y: float, width: float, height: float, colour: str, fill: float = 0.2, edge: float = 1
    ) -> None:
        """`fill` is the opacity of the inside, and `edge` the thickness of the outline."""
        self.parts.append(
            f"<rect x='{x:.1f}' y='{y:.1f}' width='{width:.2f}' height='{height:.1f}' fill='{colour}' "
            f"fill-opacity='{fill:.2f}' stroke='{colour}' stroke-width='{edge}'/>"
        )

    def line(self, points: list[Point], colour: str = GREY, width: float = 1, dashed: bool = False) -> None:
        stroke = f"stroke='{colour}' stroke-width='{width}'" + (" stroke-dasharray='4 3'" if dashed else "")
        self.parts.append(f"<polyline points='{listed(points)}' fill='none' {stroke}/>")

    def area(self, points: list[Point], colour: str, fill: float = 1) -> None:
        self.parts.append(f"<polygon points='{listed(points)}' fill='{colour}' fill-opacity='{fill}'/>")

    def arrow(self, points: list[Point], colour: str = GREY) -> None:
        before, tip = (complex(*point) for point in points[-2:])
        back = (before - tip) / abs(before - tip)
        self.line([*points[:-1], as_point(tip + 5 * back)], colour, 1.5)
        self.area([as_point(tip + back * corner) for corner in (0, 8 + 4j, 8 - 4j)], colour)

    def legend(self, y: float, colours: dict[str, str], fill: float = 0.75) -> None:
        x = 1.0
        for name, colour in colours.items():
            self.box(x, y - 11, 12, 12, colour, fill, edge=0)
            self.text(x + 17, y, name, size=13)
            x += 34 + 6.2 * len(name)

    def __str__(self) -> str:
        return "\n".join(
            [
                f"<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{self.height}' "
                f"viewBox='0 0 {WIDTH} {self.height}' role='img' font-family='Helvetica, Arial, sans-serif'>",
                f"<title>{escape(self.title)}</title>",
                *self.parts,
                "</svg>\n",
            ]
        )


def listed(points: list[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def as_point(z: complex) -> Point:
    return z.real, z.imag
