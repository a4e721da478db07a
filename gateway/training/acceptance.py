"""Whether a newly trained model may take the live one's place, going by the rows that were held out."""

from gateway.config.training import Task
from gateway.training.metrics import Metrics

MOST_FALSE_ALARMS = 0.05
# For shares it is added, and for an error it is a share of the live model's.
TOLERANCE = 0.02


def flaw(task: Task, found: Metrics) -> str | None:
    """What is wrong with it, whatever it is compared with."""
    if task == "anomaly":
        is_sane = (rate := found["false_alarm_rate"]) <= MOST_FALSE_ALARMS
        return (
            None if is_sane else f"it alarms on {rate:.1%} of the held-out healthy rows, over {MOST_FALSE_ALARMS:.0%}"
        )
    if task == "regressor":
        return None if (found["r2"] or 0) > 0 else "on the held-out rows it does no better than their mean"
    sizes = [sum(line) for line in found["confusion"]]
    if sum(map(bool, sizes)) < 2:
        return "the held-out rows are all of one class, so they cannot show that it works"
    if "roc_auc" in found:
        return (
            None if found["roc_auc"] > 0.5 + 5 * TOLERANCE else "it ranks the held-out rows little better than chance"
        )
    is_sane = found["accuracy"] > max(sizes) / sum(sizes)
    return None if is_sane else "on the held-out rows it does no better than always naming the commonest class"


def verdict(task: Task, found: Metrics, live: Metrics | str) -> tuple[bool, str]:
    """`live` is the live model's metrics, or why there are none."""
    if cause := flaw(task, found):
        return False, cause
    name = "false_alarm_rate" if task == "anomaly" else "rmse" if task == "regressor" else "average_precision"
    name = name if name in found else "accuracy"
    own = f"its {name.replace('_', ' ')} on the held-out rows is {found[name]:.4g}"
    if isinstance(live, str) or live.get(name) is None:
        return True, f"{own}, and {live if isinstance(live, str) else 'the live model has none to compare'}"
    worse_by = found[name] - live[name] if name in ("false_alarm_rate", "rmse") else live[name] - found[name]
    is_accepted = worse_by <= TOLERANCE * (live[name] if name == "rmse" else 1)
    return is_accepted, f"{own}, {'against' if is_accepted else 'worse than'} the live model's {live[name]:.4g}"
