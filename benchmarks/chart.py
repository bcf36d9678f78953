"""Draws each ratio that has a target, on a log scale, as SVG."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, floor, log2
from xml.etree.ElementTree import Element, SubElement, tostring

from benchmarks.harness import Result

_LABELS, _PLOT, _ROW, _TOP = 390, 400, 18, 44
_MET, _MISSED, _INK, _GRID = "#2b7bba", "#d9731a", "#222", "#ddd"


def chart(results: Sequence[Result]) -> str:
    rows = [(result, result.target) for result in results if result.target is not None]
    powers = [log2(value) for result, target in rows for value in (result.ratio, target, 1)]
    low, high = floor(min(powers)), ceil(max(powers))
    width, height = _LABELS + _PLOT + 50, _TOP + _ROW * len(rows) + 10
    size = {"viewBox": f"0 0 {width} {height}", "font-family": "sans-serif", "font-size": "11"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg")

    def draw(tag: str, text: str | None = None, **attributes: object) -> None:
        SubElement(svg, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}).text = text

    def x(ratio: float) -> int:
        return round(_LABELS + _PLOT * (log2(ratio) - low) / (high - low))

    draw("rect", width=width, height=height, fill="white")
    draw("text", "Times better than the peer. A black mark is the target; orange missed it.", x=10, y=16, fill=_INK)
    for ratio in (2**power for power in range(low, high + 1)):
        draw("line", x1=x(ratio), x2=x(ratio), y1=_TOP - 4, y2=height - 10, stroke=_INK if ratio == 1 else _GRID)
        draw("text", str(Fraction(ratio)), x=x(ratio), y=_TOP - 8, text_anchor="middle", fill=_INK)
    for index, (result, target) in enumerate(rows):
        y, (left, right) = _TOP + _ROW * index, sorted((x(1), x(result.ratio)))
        draw("text", result.name.replace("`", ""), x=_LABELS - 8, y=y + 12, text_anchor="end", fill=_INK)
        draw("rect", x=left, y=y + 3, width=right - left, height=11, fill=_MET if result.ratio >= target else _MISSED)
        draw("rect", x=x(target) - 1, y=y + 1, width=2, height=15, fill=_INK)
        shown = f"{result.ratio:.0f}x" if result.ratio >= 10 else f"{result.ratio:.2g}x"
        draw("text", shown, x=max(right, x(target)) + 5, y=y + 12, fill=_INK)
    return tostring(svg, "unicode") + "\n"
