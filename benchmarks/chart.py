"""The bar chart of speed-ups, as SVG."""

import functools
import math
from xml.etree.ElementTree import Element, tostring

from zeropoint.tools import markup

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 270, 60, 44, 20
INK, GRID, AHEAD, BEHIND = "#24292f", "#d8dee4", "#2563eb", "#c2410c"


def draw_speedups(speedups, title):
    """One bar for each name, longest first, with a line at parity."""
    bottom = TOP + ROW * len(speedups)
    limit = math.ceil(max([1, *speedups.values()]))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    svg.attrib |= {
        "viewBox": f"0 0 {WIDTH} {bottom + 30}",
        "width": str(WIDTH),
        "font-family": "system-ui, sans-serif",
        "font-size": "12",
        "fill": INK,
    }

    add = functools.partial(markup.add, svg)

    def x(ratio):
        return round(LEFT + (WIDTH - LEFT - RIGHT) * ratio / limit, 1)

    add("title", title)
    add("rect", width="100%", height="100%", fill="white")
    add("text", title, x=LEFT, y=24, font_size=14, font_weight=600)
    for tick in range(0, limit + 1, math.ceil(limit / 8)):
        add("line", x1=x(tick), x2=x(tick), y1=TOP - 4, y2=bottom + 2, stroke=GRID)
        add("text", f"{tick}×", x=x(tick), y=bottom + 18, text_anchor="middle")
    for row, (name, ratio) in enumerate(sorted(speedups.items(), key=lambda item: -item[1])):
        y, colour = TOP + row * ROW, AHEAD if ratio >= 1 else BEHIND
        add("text", name, x=LEFT - 8, y=y + 12, text_anchor="end")
        add("rect", x=LEFT, y=y, width=round(x(ratio) - LEFT, 1), height=ROW - 5, fill=colour)
        add("text", f"{ratio:.1f}×", x=x(ratio) + 5, y=y + 12)
    add("line", x1=x(1), x2=x(1), y1=TOP - 4, y2=bottom + 2, stroke=INK, stroke_dasharray="3 3")
    return tostring(svg, encoding="unicode") + "\n"
