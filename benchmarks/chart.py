"""The bar chart of speed-ups, as SVG."""

import functools
import math
from xml.etree.ElementTree import Element, tostring

from zeropoint.tools import markup

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 270, 60, 44, 20
INK, GRID, AHEAD, BEHIND = "#24292f", "#d8dee4", "#2563eb", "#c2410c"


def draw_speedups(speedups, title):
    """One bar for each name, longest first. Bars start at parity, on a logarithmic axis."""
    bottom = TOP + ROW * len(speedups)
    lowest = math.floor(math.log2(min([1, *speedups.values()])))
    highest = math.ceil(math.log2(max([2, *speedups.values()])))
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
        return round(
            LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(ratio) - lowest) / (highest - lowest), 1
        )

    add("title", title)
    add("rect", width="100%", height="100%", fill="white")
    add("text", title, x=LEFT, y=24, font_size=14, font_weight=600)
    for tick in (2**power for power in range(lowest, highest + 1)):
        add("line", x1=x(tick), x2=x(tick), y1=TOP - 4, y2=bottom + 2, stroke=GRID)
        add("text", f"{tick:g}×", x=x(tick), y=bottom + 18, text_anchor="middle")
    for row, (name, ratio) in enumerate(sorted(speedups.items(), key=lambda item: -item[1])):
        y, colour = TOP + row * ROW, AHEAD if ratio >= 1 else BEHIND
        add("text", name, x=LEFT - 8, y=y + 12, text_anchor="end")
        start, stop = sorted([x(1), x(ratio)])
        add("rect", x=start, y=y, width=round(stop - start, 1), height=ROW - 5, fill=colour)
        add("text", f"{ratio:.1f}×", x=stop + 5, y=y + 12)
    add("line", x1=x(1), x2=x(1), y1=TOP - 4, y2=bottom + 2, stroke=INK)
    return tostring(svg, encoding="unicode") + "\n"
