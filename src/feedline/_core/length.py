"""A plan's length: a count, or the reason why there is none."""

from dataclasses import dataclass

LONGEST = 2**63 - 1


@dataclass(frozen=True)
class Unknown:
    """The length of a finite stream, which cannot be known from the named step on."""

    step: str


@dataclass(frozen=True)
class Endless:
    """The length of a plan that the named step makes endless."""

    step: str


Length = int | Unknown | Endless


def length_text(length: Length, unit: str) -> str:
    if isinstance(length, int):
        singular = unit.removesuffix("es" if unit.endswith("ches") else "s")
        return f"{length:,} {singular if length == 1 else unit}"
    return f"endless {unit}" if isinstance(length, Endless) else f"? {unit}"


def no_length_reason(length: Unknown | Endless) -> str:
    if isinstance(length, Endless):
        return f"{length.step} makes it endless"
    return f"{length.step} makes it unknown until the data has been read"
