"""Metrics as people read them."""

from collections.abc import Mapping
from typing import Any

_NAMES = {
    "f1": "F1",
    "false_alarm_rate": "False alarm rate",
    "missed_alarm_rate": "Missed alarm rate",
    "precision": "Precision",
    "average_precision": "Average precision",
    "roc_auc": "ROC AUC",
    "accuracy": "Accuracy",
    "macro_f1": "Mean F1 of the classes",
    "rmse": "RMSE",
    "mae": "MAE",
    "bias": "Mean error",
    "r2": "R squared",
    "threshold": "Threshold",
}
_SHARES = ("false_alarm_rate", "missed_alarm_rate", "precision", "accuracy")
_LEFT_OUT = {
    "skipped_in_alarm": "in alarm",
    "unlabelled": "with no label yet",
    "incomplete": "with a NULL input",
    "unscored": "that the model answers with NULL",
}


def figures(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    found = ((key, name, metrics[key]) for key, name in _NAMES.items() if metrics.get(key) is not None)
    return [(name, f"{value:.2%}" if key in _SHARES else f"{value:.4g}") for key, name, value in found]


def left_out(counts: Mapping[str, Any]) -> str:
    parts = [f"{counts[key]:,} {words}" for key, words in _LEFT_OUT.items() if counts.get(key)]
    return f"; left out: {', '.join(parts)}" if parts else ""


def rows_used(summary: Mapping[str, Any]) -> str:
    sample = f", a sample of {summary['sampled_from']:,}," * (summary["sampled_from"] > summary["rows"])
    return f"{summary['rows']:,} rows{sample} from {summary['source']}{left_out(summary)}"
