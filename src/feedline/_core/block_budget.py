"""Keeps a block small when its rows are far larger than those from which it was sized."""

from contextvars import ContextVar
from dataclasses import dataclass


class BlockTooLarge(BaseException):
    """Makes the runtime ask for fewer rows. It is no failure, so no `except Exception` sees it."""


@dataclass(slots=True)
class BlockBudget:
    limit: float
    claimed: int = 0
    files: int = 0


current_budget: ContextVar[BlockBudget | None] = ContextVar("current_budget", default=None)


def claim_bytes(count: int) -> None:
    """Called within `read` before it copies so many bytes. A single element is never too large."""
    if (budget := current_budget.get()) is not None:
        budget.claimed += count
        if budget.claimed > budget.limit:
            raise BlockTooLarge


def claim_files(count: int) -> None:
    """Called within `read` for the files that it checks once each, whatever their rows."""
    if (budget := current_budget.get()) is not None:
        budget.files += count
