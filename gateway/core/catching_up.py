"""Changes that no event of this gateway's made: a peer's, a load's, a forgotten key's.

They stand whatever becomes of them, so each of their rows is an entry of the log, and one that fails is set aside.
The watchers go in turn, each after all that can change its source. So none sees half of what one cause did.
"""

from collections.abc import Sequence

from gateway.core.attempts import Attempt, Attempts
from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.watch import Backlog, Watch
from gateway.core.usersql import UserSql
from gateway.core.watching import CAUSE
from gateway.sql.changes import FROM_PEER


def catch_up(watches: Sequence[Watch], sql: UserSql, run: Attempt, attempts: Attempts, effects: Effects) -> None:
    """It moves `effects.first_seq` past the numbers that it takes."""
    try:
        for watch in (each for each in watches if each.has_changes):
            for backlog in watch.backlog(effects.now.wall):
                _run_backlog(watch, backlog, sql, run, attempts, effects)
    finally:
        sql.causes = {}


def _run_backlog(
    watch: Watch, backlog: Backlog, sql: UserSql, run: Attempt, attempts: Attempts, effects: Effects
) -> None:
    for reason, shown in backlog.faults:
        effects.set_aside[effects.first_seq] = (watch.owner, reason, shown)
        effects.first_seq += 1
    seqs = range(effects.first_seq, effects.first_seq + len(backlog.columns[CAUSE]))
    frame = Frame({"_seq": list(seqs), **backlog.columns})
    sql.causes = dict(zip(seqs, frame.rows([CAUSE, FROM_PEER]), strict=True))
    attempts.run(run, {watch.backlog_frame: frame}, seqs.start, seqs.stop, effects)
    for seq in list(effects.rejects):
        effects.set_aside[seq] = (watch.owner, effects.rejects.pop(seq), watch.as_json(frame, seq - seqs.start))
    effects.first_seq = seqs.stop
