"""A comparison as one self-contained HTML page."""

import math
from collections.abc import Callable
from xml.etree.ElementTree import Element, tostring

from zeropoint.quant import Spec

from .comparison import Comparison, Difference, Layer
from .markup import add

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --total: #94a3b8; --own: #e8590c; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.4em; margin-bottom: 0; }
h2 { font-size: 1.05em; margin: 1.6em 0 0.3em; }
h1, p, .name { overflow-wrap: anywhere; }
.verdict { border-left: 4px solid #2f9e44; background: #2f9e4418; padding: 0.6em 1em; }
.verdict.differs { border-color: var(--own); background: #e8590c18; }
.key::before { content: "■ "; }
.key.accumulated::before { color: var(--total); }
.key.isolated::before { color: var(--own); }
.key { display: block; }
a { color: inherit; text-decoration: none; }
a:hover { text-decoration: underline; }
summary { cursor: pointer; list-style: none; }
svg { width: 100%; font-size: 12px; fill: currentColor; }
svg line { stroke: var(--line); }
svg .accumulated { fill: var(--total); }
svg .isolated { fill: var(--own); }
svg .column { fill: transparent; }
svg a:hover .column { fill: var(--line); }
table { border-collapse: collapse; width: 100%; font-size: 13px; margin-top: 1.5em; }
thead { position: sticky; top: 0; background: Canvas; }
th, td { padding: 0.25em 0.6em; text-align: left; border-bottom: 1px solid var(--line); }
th[colspan] { text-align: center; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
tr { scroll-margin-top: 6em; }
tr.differs { background: #e8590c14; }
tr.first { font-weight: 600; background: #e8590c38; }
tr:target { outline: 2px solid var(--own); }
"""
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1100, 200, 50, 10, 24
FIGURES = ("largest", "differing", "saturated")


def figures(difference: Difference) -> list[str]:
    """The difference as text, under the headings `FIGURES`."""
    shares = (difference.differing, difference.saturated)
    percents = ["0" if s == 0 else "<0.1%" if s < 0.001 else f"{s:.1%}" for s in shares]
    return [f"{difference.largest:.5g}", *percents]


def page(comparison: Comparison, model: str, against: str) -> str:
    html = Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
    add(head, "title", f"{model}: layer by layer")
    add(head, "style", _STYLE)
    add(body, "h1", model)
    add(body, "p", against)
    if comparison.first is None:
        add(body, "p", comparison.verdict, class_="verdict")
    else:
        verdict = add(body, "p", class_="verdict differs")
        add(verdict, "a", comparison.verdict, href=f"#layer-{comparison.first}")
    keys = add(body, "p")
    add(keys, "span", "Accumulated: both sides run from the input.", class_="key accumulated")
    add(
        keys, "span", "Isolated: each layer is fed the other side's tensors.", class_="key isolated"
    )
    add(body, "h2", "Largest difference by layer, in steps (integer tensors)")
    _plot(body, comparison, lambda layer, d: d.largest * (layer.spec.dtype.kind != "f"))
    add(body, "h2", "Values that differ by layer, in percent")
    _plot(body, comparison, lambda layer, d: 100 * d.differing)
    _table(body, comparison)
    return "<!doctype html>\n" + tostring(html, encoding="unicode", method="html")


def _plot(
    body: Element, comparison: Comparison, measure: Callable[[Layer, Difference], float]
) -> None:
    layers = comparison.layers
    highest = max(measure(x, d) for x in layers for d in (x.accumulated, x.isolated))
    tick = _round_step(highest / 4)
    ticks = max(1, math.ceil(highest / tick))
    floor, pitch = _HEIGHT - _BOTTOM, (_WIDTH - _LEFT) / len(layers)
    unit = (floor - _TOP) / (ticks * tick)
    svg = add(body, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    for level in range(0, (ticks + 1) * tick, tick):
        y = round(floor - level * unit, 1)
        add(svg, "line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y)
        add(svg, "text", f"{level:g}", x=_LEFT - 8, y=y + 4, text_anchor="end")
    for i, layer in enumerate(layers):
        x = _LEFT + i * pitch
        if i % _round_step(len(layers) / 25) == 0:
            add(svg, "text", str(i), x=f"{x + pitch / 2:.1f}", y=floor + 17, text_anchor="middle")
        link = add(svg, "a", href=f"#layer-{i}")
        add(link, "title", f"#{i} {layer.operator} {layer.label}")
        add(link, "rect", class_="column", x=f"{x:.2f}", width=f"{pitch:.2f}", y=0, height=floor)
        for kind, inset in (("accumulated", 0.08), ("isolated", 0.25)):
            value = measure(layer, getattr(layer, kind))
            # One value in a million must still show.
            height = round(max(value * unit, 2), 1) if value else 0
            place = {"x": f"{x + inset * pitch:.2f}", "width": f"{(1 - 2 * inset) * pitch:.2f}"}
            add(link, "rect", class_=kind, y=round(floor - height, 1), height=height, **place)


def _round_step(least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20, ... that is at least `least`."""
    power = 10 ** math.floor(math.log10(max(least, 1)))
    return int(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least))


def _table(body: Element, comparison: Comparison) -> None:
    table = add(body, "table")
    head, rows = add(table, "thead"), add(table, "tbody")
    groups, headings = add(head, "tr"), add(head, "tr")
    for title in ("#", "operator", "tensor", "type"):
        add(groups, "th", title, rowspan=2)
    for title in ("accumulated", "isolated"):
        add(groups, "th", title, colspan=len(FIGURES))
        for figure in FIGURES:
            add(headings, "th", figure, class_="number")
    first = comparison.first
    for i, layer in enumerate(comparison.layers):
        style = "first" if i == first else "differs" if layer.differs(comparison.tolerance) else ""
        row = add(rows, "tr", id=f"layer-{i}", class_=style)
        add(row, "td", str(i))
        add(row, "td", layer.operator)
        if layer.label == layer.name:
            add(row, "td", layer.name, class_="name")
        else:
            details = add(add(row, "td", class_="name"), "details")
            add(details, "summary", layer.label)
            add(details, "div", layer.name)
        add(row, "td", str(Spec(layer.spec.shape, layer.spec.dtype)))
        for text in figures(layer.accumulated) + figures(layer.isolated):
            add(row, "td", text, class_="number")
