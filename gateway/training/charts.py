"""Plots as inline SVG. The page's style sheet colours them."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from html import escape

from gateway.times import DAY, SECOND

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 290, 64, 24, 12, 46
_TIME_STEPS = [SECOND * each for each in (1, 2, 5, 15, 30, 60, 120, 300, 900, 1_800, 3_600, 7_200, 21_600, 43_200)]
_TIME_STEPS += [DAY * each for each in (1, 2, 7, 14, 30, 91, 365)]

Point = tuple[float, float]


class Axis:
    def __init__(self, title: str, low: float, high: float, kind: str = "number") -> None:
        """`kind` is "number", "share" or "time"."""
        slack = 0 if high > low else SECOND if kind == "time" else max(abs(low) * 0.05, 0.5)
        self.title, self.low, self.high, self._kind = title, float(low - slack), float(high + slack), kind

    def share(self, value: float) -> float:
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))

    def ticks(self) -> list[tuple[float, str]]:
        least = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(least))
        steps = [*(_TIME_STEPS if self._kind == "time" else []), *(power * each for each in (1, 2, 5, 10))]
        step = next(each for each in steps if each >= least)
        places = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(place * step, self._shown(place * step, step)) for place in places]

    def _shown(self, value: float, step: float) -> str:
        if self._kind != "time":
            return f"{value * 100:.6g}%" if self._kind == "share" else f"{value:,.7g}"
        form = "%Y-%m-%d" if step >= DAY else "%d %b %H:%M" if step >= 60 * SECOND else "%H:%M:%S"
        return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=value)).strftime(form)


class Chart:
    """A `style` is a class of the page. What has a `name` is in the legend."""

    def __init__(self, title: str, x: Axis, y: Axis, is_wide: bool = False) -> None:
        self._title, self._x, self._y, self._is_wide = title, x, y, is_wide
        self._width = 1_000 if is_wide else 480
        self._marks: list[str] = []
        self._legend: dict[str, str] = {}

    def line(self, points: Iterable[Point], style: str, name: str = "") -> None:
        self._add("M" + "L".join(dict.fromkeys(map(self._at, points))), f"line {style}", name)

    def dots(self, points: Iterable[Point], style: str, name: str = "", size: str = "dots") -> None:
        self._add("".join(f"M{each}h0" for each in dict.fromkeys(map(self._at, points))), f"{size} {style}", name)

    def spans(
        self, spans: Iterable[tuple[float, float, float]], style: str, name: str = "", size: str = "spans"
    ) -> None:
        """Upright strokes, each at an x from a low to a high."""
        path = "".join(f"M{self._at((x, low))}L{self._at((x, high))}" for x, low, high in spans)
        self._add(path, f"{size} {style}", name)

    def html(self, caption: str = "") -> str:
        right, bottom, parts = self._width - _RIGHT, _HEIGHT - _BOTTOM, []
        for value, text in self._x.ticks():
            x = self._across(value)
            parts.append(f'<path class="grid" d="M{x},{_TOP}V{bottom}"/><text x="{x}" y="{bottom + 17}">{text}</text>')
        for value, text in self._y.ticks():
            y = self._down(value)
            parts.append(f'<path class="grid" d="M{_LEFT},{y}H{right}"/>')
            parts.append(f'<text class="end" x="{_LEFT - 7}" y="{y + 4:.1f}">{text}</text>')
        parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}">{escape(self._x.title)}</text>')
        parts.append(
            f'<text transform="translate(12,{(_TOP + bottom) / 2}) rotate(-90)">{escape(self._y.title)}</text>'
        )
        legend = "".join(f'<span><i class="{style}"></i>{escape(name)}</span>' for name, style in self._legend.items())
        return figure(
            self._title,
            [
                f'<p class="legend">{legend}</p>',
                f'<svg viewBox="0 0 {self._width} {_HEIGHT}" role="img" aria-label="{escape(self._title)}">',
                *parts,
                *self._marks,
                "</svg>",
            ],
            caption,
            self._is_wide,
        )

    def _add(self, path: str, classes: str, name: str) -> None:
        if len(path) > 1:
            self._marks.append(f'<path class="{classes}" d="{path}"/>')
            if name:
                self._legend[name] = classes.split()[-1]

    def _across(self, x: float) -> float:
        return round(_LEFT + self._x.share(x) * (self._width - _LEFT - _RIGHT), 1)

    def _down(self, y: float) -> float:
        return round(_TOP + (1 - self._y.share(y)) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def _at(self, point: Point) -> str:
        return f"{self._across(point[0])},{self._down(point[1])}"


def figure(title: str, body: Sequence[str], caption: str = "", is_wide: bool = False) -> str:
    below = f"<figcaption>{escape(caption)}</figcaption>" if caption else ""
    return f'<figure class="{"wide" * is_wide}"><h2>{escape(title)}</h2>{"".join(body)}{below}</figure>'
