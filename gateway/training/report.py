"""An evaluation as one web page, which fetches nothing and whose size does not grow with the rows."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.times import format_time
from gateway.training import wording
from gateway.training.charts import Axis, Chart, figure
from gateway.training.evaluate import Evaluation
from gateway.training.judging import ANSWER, SCORE
from gateway.training.metrics import Flags, Floats, Metrics, curve
from gateway.training.rows import LABEL, TIME

_TIME_SLICES, _CURVE_POINTS, _DOTS, _ERROR_BINS, _ACCURACY_SLICES = 450, 400, 3_000, 40, 50
_LONGEST_NAME = 40
_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2330; --faint: #5b6575; --grid: #e3e6ec;
  --first: #2a6fdb; --second: #d9480f }
@media (prefers-color-scheme: dark) { :root { --page: #12151b; --card: #1b2029; --ink: #e6e9ef; --faint: #9aa4b5;
  --grid: #2e3542; --first: #6ea8ff; --second: #ff9558 } }
body { margin: 0 auto; max-width: 1080px; padding: 24px 16px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 16px; margin: 0 } p { margin: 4px 0; color: var(--faint) }
dl { display: flex; flex-wrap: wrap; gap: 8px; margin: 16px 0 } dl div { flex: 1 0 auto }
dt, figcaption, .legend { font-size: 13px; color: var(--faint) } dd { margin: 0; font-size: 22px; font-weight: 600 }
main { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
figure, dl div { margin: 0; padding: 12px 14px; background: var(--card); border: 1px solid var(--grid);
  border-radius: 8px; overflow-x: auto }
.wide { grid-column: 1 / -1 } .wide svg { min-width: 700px } svg { display: block; width: 100% }
text { fill: var(--faint); font-size: 12px; text-anchor: middle } .end { text-anchor: end }
path { fill: none; stroke: currentColor; stroke-linecap: round; stroke-linejoin: round }
.grid { color: var(--grid) } .first { color: var(--first) } .second { color: var(--second) } .mark { color: var(--ink) }
.line { stroke-width: 2 } .line.mark { stroke-width: 1.2; stroke-dasharray: 5 5 } .point { stroke-width: 10 }
.spans { stroke-width: 2.2; opacity: .8 } .dots { stroke-width: 3.5; opacity: .5 }
.bars { stroke-width: 8; stroke-linecap: butt } .legend { min-height: 19px } .legend span { margin-right: 14px }
i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 5px; background: currentColor }
i.mark { width: 18px; height: 0; margin-bottom: 3px; border-top: 2px dashed; border-radius: 0; background: none }
table { border-collapse: collapse; margin: 10px 0; font-variant-numeric: tabular-nums; white-space: nowrap }
td, th { padding: 5px 12px; text-align: right; border: 1px solid var(--grid) } th { font-weight: 500 }
td { background: color-mix(in srgb, currentColor var(--share), transparent) }
td b { color: var(--ink); font-weight: 400 }
"""


def report_page(evaluation: Evaluation) -> str:
    summary = evaluation.summary
    title = escape(f"{summary['model']}, version {summary['version']}")
    lines = [f"Pipeline {summary['pipeline']}, {summary['task']}: {wording.rows_used(summary)}.", *evaluation.notes]
    tiles = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in wording.figures(summary["metrics"]))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{_STYLE}</style><body><h1>{title}</h1>"
        f"{''.join(f'<p>{escape(line)}</p>' for line in lines)}<dl>{''.join(tiles)}</dl>"
        f"<main>{''.join(_figures(evaluation))}</main></body></html>\n"
    )


def _figures(evaluation: Evaluation) -> Iterator[str]:
    judge, answers, metrics = evaluation.judge, evaluation.answers, evaluation.summary["metrics"]
    times, scores = answers[TIME], answers[SCORE]
    if judge.task == "regressor":
        yield from _regression(times, answers[LABEL].astype(np.float64), scores)
    elif judge.is_binary(answers):
        names = ["healthy", "faulty"] if judge.task == "anomaly" else [f"class {each}" for each in metrics["classes"]]
        truth = judge.truth(answers)
        yield _scores_over_time(times, truth, scores, metrics["threshold"], names)
        if truth.any():
            yield _precision_and_recall(truth, scores, metrics)
        yield _thresholds(truth, scores, metrics["threshold"])
        if truth.any():
            yield _confusion(names, metrics["confusion"])
    else:
        yield _confusion(metrics["classes"], metrics["confusion"])
        yield _accuracy_over_time(times, answers[LABEL] == answers[ANSWER])


def _time_axis(times: NDArray[np.int64]) -> Axis:
    first, last = (str(format_time(int(each)))[:10] for each in (times.min(), times.max()))
    return Axis(f"Time (UTC), {first}{f' to {last}' * (last != first)}", times.min(), times.max(), "time")


def _slices(axis: Axis, times: NDArray[np.int64], values: Floats, most: int) -> Iterator[tuple[float, Floats]]:
    """The middle of each slice of the axis that has rows, and their values."""
    width = (axis.high - axis.low) / most
    places = np.minimum((times - axis.low) // width, most - 1)
    order = np.argsort(places, kind="stable")
    used, starts = np.unique(places[order], return_index=True)
    for place, part in zip(used, np.split(values[order], starts[1:]), strict=False):
        yield axis.low + (place + 0.5) * width, part


def _ranges(axis: Axis, times: NDArray[np.int64], values: Floats) -> list[tuple[float, float, float]]:
    return [(time, part.min(), part.max()) for time, part in _slices(axis, times, values, _TIME_SLICES)]


def _score_axis(title: str, scores: Floats, threshold: float) -> Axis:
    """A few huge scores must not flatten what happens around the threshold."""
    low, high = min(scores.min(), threshold, 0), max(scores.max(), threshold)
    return Axis(title, low, min(high, max(low + 6 * (threshold - low), 1, np.median(scores))))


def _scores_over_time(
    times: NDArray[np.int64], truth: Flags, scores: Floats, threshold: float, names: list[str]
) -> str:
    x, y = _time_axis(times), _score_axis("Score", scores, threshold)
    chart = Chart("Score over time", x, y, is_wide=True)
    for chosen, style, name in zip((~truth, truth), ("first", "second"), names, strict=True):
        chart.spans(_ranges(x, times[chosen], scores[chosen]), style, name[:_LONGEST_NAME])
    chart.line([(x.low, threshold), (x.high, threshold)], "mark", "threshold")
    cut = f" Scores above {y.high:.3g} are drawn at the top." * bool(scores.max() > y.high)
    return chart.html(f"Each stroke runs from the lowest to the highest score in its slice of time.{cut}")


def _spread_over(values: NDArray[Any]) -> NDArray[np.intp]:
    """A bounded number of places, in even steps of these rising values."""
    steps = np.searchsorted(values, np.linspace(values[0], values[-1], _CURVE_POINTS))
    return np.unique(np.minimum([*steps, len(values) - 1], len(values) - 1))


def _precision_and_recall(truth: Flags, scores: Floats, metrics: Metrics) -> str:
    _, hits, false_alarms = curve(truth, scores)
    recall, precision, places = hits / hits[-1], hits / (hits + false_alarms), _spread_over(hits)
    places = places[hits[places] > 0]
    chart = Chart("Precision against recall", Axis("Recall", 0, 1, "share"), Axis("Precision", 0, 1, "share"))
    chart.line([(0, truth.mean()), (1, truth.mean())], "mark", "chance")
    chart.line([(0, precision[places[0]]), *zip(recall[places], precision[places], strict=True)], "first", "the model")
    if metrics["precision"] is not None:
        chart.dots([(metrics["recall"], metrics["precision"])], "second", "at the threshold", "point")
    return chart.html()


def _thresholds(truth: Flags, scores: Floats, threshold: float) -> str:
    x = _score_axis("Threshold", scores, threshold)
    chart = Chart("Threshold against false alarms", x, Axis("Share of rows", 0, 1, "share"))
    tried = np.linspace(x.low, x.high, _CURVE_POINTS)
    for chosen, style, name in ((~truth, "first", "false alarms"), (truth, "second", "missed alarms")):
        if chosen.any():
            quiet = np.searchsorted(np.sort(scores[chosen]), tried, side="right") / chosen.sum()
            chart.line(zip(tried, quiet if chosen is truth else 1 - quiet, strict=True), style, name)
    chart.line([(threshold, 0), (threshold, 1)], "mark", "threshold")
    return chart.html()


def _confusion(classes: list[Any], matrix: list[list[int]]) -> str:
    heads = [f"<th>{escape(str(each)[:_LONGEST_NAME])}</th>" for each in classes]
    lines = [f"<table><tr><th>label \\ answer</th>{''.join(heads)}</tr>"]
    for own, (head, line) in enumerate(zip(heads, matrix, strict=True)):
        cells = (
            f'<td class="{"first" if place == own else "second"}" style="--share:{0.5 * rows / sum(line):.0%}">'
            f"<b>{rows:,}</b></td>"
            if rows
            else "<td></td>"
            for place, rows in enumerate(line)
        )
        lines.append(f"<tr>{head}{''.join(cells)}</tr>")
    return figure(
        "Confusion matrix", [*lines, "</table>"], "A line for each label, and a column for each answer.", True
    )


def _accuracy_over_time(times: NDArray[np.int64], is_right: Flags) -> str:
    x = _time_axis(times)
    chart = Chart("Accuracy over time", x, Axis("Accuracy", 0, 1, "share"), is_wide=True)
    points = [(time, part.mean()) for time, part in _slices(x, times, is_right.astype(np.float64), _ACCURACY_SLICES)]
    chart.line(points, "first")
    chart.dots(points, "first")
    return chart.html()


def _regression(times: NDArray[np.int64], truth: Floats, predicted: Floats) -> Iterator[str]:
    errors, x = predicted - truth, _time_axis(times)
    reach = abs(errors).max() or 1
    chart = Chart("Error over time", x, Axis("Prediction less label", -reach, reach), is_wide=True)
    chart.spans(_ranges(x, times, errors), "first")
    chart.line([(x.low, 0), (x.high, 0)], "mark")
    yield chart.html("Each stroke runs from the lowest to the highest error in its slice of time.")

    low, high = min(truth.min(), predicted.min()), max(truth.max(), predicted.max())
    chart = Chart("Prediction against label", Axis("Label", low, high), Axis("Prediction", low, high))
    shown = np.linspace(0, len(truth) - 1, min(len(truth), _DOTS)).astype(int)
    chart.dots(zip(truth[shown], predicted[shown], strict=True), "first", f"{len(shown):,} rows")
    chart.line([(low, low), (high, high)], "mark", "no error")
    yield chart.html()

    counts, edges = np.histogram(errors, _ERROR_BINS, (-reach, reach))
    shares = counts / len(errors)
    chart = Chart("Errors", Axis("Prediction less label", -reach, reach), Axis("Rows", 0, shares.max(), "share"))
    middles = (edges[:-1] + edges[1:]) / 2
    chart.spans([(middle, 0, share) for middle, share in zip(middles, shares, strict=True)], "first", size="bars")
    yield chart.html()
