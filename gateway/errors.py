"""Faults that are the user's to mend. Anything else that is raised is a bug of ours."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class GatewayError(Exception):
    """A command failed for a reason that its message explains."""

    exit_status = 1


class ConfigError(GatewayError):
    """The configuration or the command line is wrong."""

    exit_status = 2

    def __init__(self, cause: str, fix: str = "", key: str = "", file: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix, self.key, self.file = cause, fix, key, file

    def __str__(self) -> str:
        problem = ": ".join(part for part in (self.file, self.key, self.cause) if part)
        return f"{problem}\n  {self.fix}" if self.fix else problem


class EventError(Exception):
    """One event cannot be processed. It goes to `rejects`, and costs nothing else."""


class ModelHung(EventError):
    """A model's run had to be stopped."""


# What arithmetic and comparison raise when a value is not of the kind that its expression promised.
VALUE_FAULTS = (TypeError, ValueError, ArithmeticError)


@contextmanager
def located(key: str = "", file: str = "") -> Iterator[None]:
    """Say where the configuration errors raised inside come from, unless they already know."""
    try:
        yield
    except ConfigError as error:
        error.key = error.key or key
        error.file = error.file or file
        raise


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A fix for a name that does not exist: the nearest one that does, or else all of them."""
    names = sorted(set(known))
    if nearest := difflib.get_close_matches(wrong.lower(), names, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."
