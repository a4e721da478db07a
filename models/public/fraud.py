"""The fraud handbook: train on a week, wait a week for its labels, and test on the next."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gateway.training.metrics import ranking
from models.public.workspace import Figures, RecipeError, Workspace, files_below, open_text

STANDARD_WEEK = date(2018, 7, 25)
DAY, WEEK = timedelta(1), timedelta(7)
CARDS_CHECKED_A_DAY = 100
# The longest window, and the labels' delay.
_HISTORY = 30 * DAY + WEEK


class Payment(NamedTuple):
    id: int
    day: date
    card: str
    is_fraud: bool


def run(workspace: Workspace, data: Path, start: date) -> Figures:
    payments = _by_day(files_below(data, ".csv"), workspace.folder / "payments", start, start + 3 * WEEK)
    tested = tested_payments(payments, start)
    if not any(each.day < start + WEEK for each in payments) or not any(each.is_fraud for each in tested):
        raise RecipeError(
            f"it takes payments, and frauds, from {start} to {start + 3 * WEEK - DAY}, in CSV below {data}"
        )
    inputs = ("--input", "payments=payments", "labels=payments", "--delay", "labels=7d")
    history = ("--where", _between(start - _HISTORY, start + WEEK))
    trained = workspace.model("train", "scored", *inputs, *history, "--rows", _between(start, start + WEEK, "ts"))
    rows = workspace.batch("scored", *inputs, "--where", _between(start + 2 * WEEK - _HISTORY, start + 3 * WEEK))
    risks = {row["id"]: row["risk"] or 0.0 for row in rows}
    if lost := sum(each.id not in risks for each in tested):
        raise RecipeError(f"{lost:,} of the test week's payments were rejected")
    return {
        **ranking(np.array([each.is_fraud for each in tested]), np.array([risks[each.id] for each in tested])),
        "card_precision_at_100": card_precision(tested, risks),
        "train_start": str(start),
        "train_rows": trained["rows"],
        "train_frauds": sum(each.is_fraud for each in payments if each.day < start + WEEK),
        "test_rows": len(tested),
        "test_frauds": sum(each.is_fraud for each in tested),
    }


def tested_payments(payments: Sequence[Payment], start: date) -> list[Payment]:
    """Those of the third week, apart from cards that are by then known to be compromised."""
    first_fraud: dict[str, date] = {}
    for each in sorted((each for each in payments if each.is_fraud), key=lambda each: each.day):
        first_fraud.setdefault(each.card, each.day)
    week = (each for each in payments if each.day >= start + 2 * WEEK)
    return [each for each in week if first_fraud.get(each.card, date.max) > each.day - WEEK - DAY]


def card_precision(
    payments: Sequence[Payment], risks: Mapping[int, float], checked: int = CARDS_CHECKED_A_DAY
) -> float:
    caught, shares = set[str](), []
    for day in sorted({each.day for each in payments}):
        today = [each for each in payments if each.day == day and each.card not in caught]
        highest: dict[str, float] = defaultdict(float)
        for each in today:
            highest[each.card] = max(highest[each.card], risks[each.id])
        riskiest = sorted(highest, key=lambda card: -highest[card])[:checked]
        found = {each.card for each in today if each.is_fraud}.intersection(riskiest)
        shares.append(len(found) / checked)
        caught |= found
    return float(np.mean(shares))


def _by_day(files: Sequence[Path], folder: Path, start: date, end: date) -> list[Payment]:
    """Copies the rows that are needed into a folder for each day, so that --where opens no other.

    Gives the payments from `start` on.
    """
    payments, first, after = [], str(start - _HISTORY), str(end)
    for number, file in enumerate(files):
        with open_text(file) as lines:
            rows = csv.reader(lines)
            try:
                header = next(rows, [])
                time, id_, card, fraud = map(header.index, ("TX_DATETIME", "TRANSACTION_ID", "CUSTOMER_ID", "TX_FRAUD"))
                wanted = (row for row in rows if row and first <= row[time] < after)
                for day, group in groupby(wanted, partial(_day_of, time)):
                    (copy := folder / f"day={day}" / f"{number}.csv").parent.mkdir(parents=True, exist_ok=True)
                    found = list(group)
                    with copy.open("a", newline="") as out:
                        csv.writer(out).writerows(found if out.tell() else [header, *found])
                    if day >= start:
                        payments += [Payment(int(row[id_]), day, row[card], float(row[fraud]) == 1) for row in found]
            except (ValueError, IndexError, csv.Error) as error:
                raise RecipeError(f"{file} is not laid out as the handbook's files are: {error}") from None
    return payments


def _between(start: date, end: date, column: str = "day") -> str:
    return f"{column} >= '{start}' AND {column} < '{end}'"


def _day_of(place: int, row: Sequence[str]) -> date:
    return date.fromisoformat(row[place][:10])
