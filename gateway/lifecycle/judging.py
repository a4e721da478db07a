"""What a trial's figures say. Both versions saw the same rows, so a real fault in the plant counts against neither."""

from typing import Any

from gateway.config.models import Updates
from gateway.scoring.slot import Comparison, Trial

_LEAST_SLOW_RUNS, _MOST_SLOW_SHARE = 5, 0.05
_LEAST_ALARMS = 10


def hindrance(trial: Trial) -> str | None:
    """A fault that costs time even in shadow."""
    figures = trial.so_far
    if trial.has_hung:
        return trial.last_error
    if figures.slow_runs >= max(_LEAST_SLOW_RUNS, _MOST_SLOW_SHARE * figures.runs):
        limit = f"`max_latency`, {trial.latency_limit / 1e3:g} ms a row"
        return f"{figures.slow_runs:,} of {figures.runs:,} runs took over {limit}"
    return None


def fault(trial: Trial, rules: Updates) -> str | None:
    figures = trial.so_far
    if figures.errors > rules.max_errors * max(figures.rows, rules.min_rows):
        cause = f": {trial.last_error}" if trial.last_error else ""
        return f"it gave no answer for {figures.errors:,} of {figures.rows:,} rows{cause}"
    allowed = rules.alarm_factor * figures.old_alarms + rules.alarm_margin * max(figures.judged, rules.min_rows)
    if figures.new_alarms > allowed and figures.new_alarms >= _LEAST_ALARMS:
        before = f"the version before on {figures.old_alarms:,}"
        return f"it alarms on {figures.new_alarms:,} of {figures.judged:,} rows, and {before}"
    return hindrance(trial)


def shown(figures: Comparison) -> dict[str, Any]:
    def mean(total: float, count: int) -> float | None:
        return float(f"{total / count:.6g}") if count else None

    return {
        "rows": figures.rows,
        "errors": figures.errors,
        "new_microseconds": mean(figures.new_seconds * 1e6, figures.rows),
        "old_microseconds": mean(figures.old_seconds * 1e6, figures.rows),
        "new_alarm_rate": mean(figures.new_alarms, figures.judged),
        "old_alarm_rate": mean(figures.old_alarms, figures.judged),
        "disagreement": mean(figures.new_alarms + figures.old_alarms - 2 * figures.both_alarms, figures.judged),
        "new_mean": mean(figures.new_total, figures.compared),
        "old_mean": mean(figures.old_total, figures.compared),
        "mean_difference": mean(figures.difference, figures.compared),
    }
