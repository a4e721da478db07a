"""`gateway model list`."""

from typing import Any

from gateway.cli.client import NotRunning, call
from gateway.cli.output import Table, as_cell, print_json
from gateway.config.settings import Settings
from gateway.errors import ConfigError, suggest

_COMPARED = {"microseconds": "microseconds a row", "alarm_rate": "alarm rate", "mean": "mean output"}


def run_list(settings: Settings, name: str | None, as_json: bool) -> None:
    try:
        (models,) = call(settings, "/v1/models")
    except NotRunning:
        from gateway.bundles.shelf import Shelf, described

        models = [described(each, Shelf(settings.data_dir, each).state()) for each in settings.models]
    if name is not None and name not in (names := [each["name"] for each in models]):
        raise ConfigError(f"there is no model `{name}`", suggest(name, names))
    for model in (each for each in models if name in (None, each["name"])):
        if as_json:
            print_json(model)
        else:
            _print_for_people(model, with_history=name is not None)


def in_a_line(model: dict[str, Any]) -> str:
    line = f"{model['name']}: " + (
        f"version {model['live']} is live" if model["live"] else "no version has been live yet"
    )
    if model["trial"] == "probation":
        return f"{line}, on probation beside version {model['previous']}"
    if model["trial"] == "canary":
        return f"{line}; version {model['candidate']} decides {model['share']:.1%} of rows, as a canary"
    return f"{line}; version {model['candidate']} is in shadow" if model["trial"] else line


def _print_for_people(model: dict[str, Any], with_history: bool) -> None:
    print(in_a_line(model))
    drift = sorted((model.get("drift") or {}).items(), key=lambda pair: -pair[1])
    notes = {
        "kept": ", ".join(each["version"] for each in model["kept"]),
        "trouble": model["trouble"],
        "last refusal": model.get("last_refusal"),
        "retraining": model.get("retraining"),
        "fetching": model.get("fetching"),
        "drift": ", ".join(
            f"{name} {index:.2f}{' (too far)' * (name in model['drifted'])}" for name, index in drift[:8]
        ),
    }
    for label, note in notes.items():
        if note:
            print(f"  {label}: {as_cell(' '.join(note.split()))}")
    if (trial := model.get("comparison")) and not trial["rows"]:
        print(f"\nNo rows have come in {trial['seconds']:,} s, so there is nothing to compare yet.")
    elif trial:
        print(f"\nOver {trial['rows']:,} rows in {trial['seconds']:,} s, with {trial['errors']:,} errors:")
        rows = [[label, trial[f"new_{key}"], trial[f"old_{key}"]] for key, label in _COMPARED.items()]
        Table(["", f"version {trial['new']}", f"version {trial['old']}"]).print(
            [row for row in rows if row[1] is not None]
        )
        if trial["mean_difference"] is not None:
            alarms = (
                "" if trial["disagreement"] is None else f", and only one alarms on {trial['disagreement']:.2%} of rows"
            )
            print(f"They differ by {trial['mean_difference']:.4g} on average{alarms}.")
        if trial["fault"]:
            print(f"Live, it would be taken back: {as_cell(trial['fault'])}")
    if with_history and model["history"]:
        print()
        Table(list(model["history"][0])).print([list(each.values()) for each in model["history"]])
