"""The console rules of a running gateway."""

import logging
from collections.abc import Callable

from gateway.core.site import Site
from gateway.daemon.runner import Runner
from gateway.rules.book import RuleBook
from gateway.rules.rule import Rule

log = logging.getLogger(__name__)


class Rules:
    def __init__(self, runner: Runner, book: RuleBook, put_in_force: Callable[[Site], None]) -> None:
        self.runner, self._put_in_force = runner, put_in_force
        self.adopt(book)

    def adopt(self, book: RuleBook) -> None:
        """At the start, and after a reload."""
        self.book = book
        for name, problem in book.problems.items():
            log.error("console rule `%s` is set aside: %s", name, problem)

    async def put(self, name: str, rule: Rule) -> RuleBook:
        book = await self.runner.between_batches(lambda: self._apply(self.book.plus(name, rule)))
        log.info("console rule `%s` is applied", name)
        return book

    async def remove(self, name: str) -> None:
        await self.runner.between_batches(lambda: self._apply(self.book.minus(name)))
        log.info("console rule `%s` is removed", name)

    def _apply(self, book: RuleBook) -> RuleBook:
        """The file comes first: a start clears the alarms of any rule that it does not find there."""
        book.save()
        try:
            self._put_in_force(book.site)
        except Exception:
            self.book.save()
            raise
        self.book = book
        return book
