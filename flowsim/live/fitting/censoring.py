"""Accounts for the attempts that were still running when the history was read.

The attempts that finished within a short history are mostly the short ones. Fitting those alone
would lose the long jobs, which may hold most of the slots.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Running(NamedTuple):
    """The attempts of one kind of job that had not ended."""

    ages: list[int]  # of those that started within the history
    older: int  # how many started before it
    span: int  # how long the history is


def with_the_running(
    durations: Sequence[float], weights: Sequence[float], running: Running
) -> tuple[list[float], list[float]]:
    """Returns durations and their shares, which add up to 1.

    This is the Kaplan-Meier estimate: a running attempt passes its weight on to those that lasted
    longer. What is left at the end is the share of attempts that outlast the history. By Little's
    law, their length follows from how many older attempts are still running.
    """
    scale = len(weights) / sum(weights) if weights else 1
    seen = [(time, False, weight * scale) for time, weight in zip(durations, weights, strict=True)]
    seen = sorted(seen + [(age, True, 1) for age in running.ages])
    times, shares = [], []
    surviving, at_risk = 1.0, float(len(seen))
    for time, is_running, weight in seen:
        if not is_running:
            times.append(time)
            shares.append(surviving * min(weight / at_risk, 1))
            surviving -= shares[-1]
        at_risk -= weight
    count, has_survivors = max(len(seen), 1), not seen or seen[-1][1]
    if running.older:
        share = surviving if has_survivors else 1 / count
        beyond = running.older * running.span / count / share
        times.append(running.span + beyond if has_survivors else beyond)
        shares.append(share)
    elif seen and has_survivors:
        times.append(seen[-1][0])  # a lower bound
        shares.append(surviving)
    return times, shares
