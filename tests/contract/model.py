"""A plain list model of the operators.

An operator joins the suite with one function under `@operator`. It gets a `Pipeline` and `draw`,
and returns the longer pipeline, or None where it does not apply. `chains.py` imports the files
named `steps_*.py` in this folder for that purpose.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

SOURCES, OPERATORS = [], []
LONGEST = 60


def source(fn):
    SOURCES.append(fn)
    return fn


def operator(fn):
    OPERATORS.append(fn)
    return fn


@dataclass(frozen=True)
class Pipeline:
    text: str
    build: Callable
    """Makes the dataset anew."""
    model: Callable
    """An epoch's elements, as nested lists, tuples and dicts."""
    indexed: bool = True
    form: object = ()
    """A field's shape, in which None varies; or a tuple or dict of `Of` such forms."""
    batched: bool = False
    in_order: bool = True
    """Whether `windows` and `split` apply, with no seam or overlap for the model to mind."""
    shuffles: int = 0
    draws: int = 0
    passes: Callable | None = None
    """For an epoch, the pass that each element is in, as (number, the epoch that it reads)."""

    def then(self, text, step, model, **changes):
        """`step` extends the dataset, and `model` turns the list and the epoch into a new list."""
        return replace(
            self,
            text=f"{self.text}.{text}",
            build=lambda: step(self.build()),
            model=lambda epoch: model(self.model(epoch), epoch),
            **{"passes": None, **changes},
        )

    def __repr__(self):
        return self.text


@dataclass(frozen=True)
class Of:
    """A structure of forms. It tells a tuple of fields from a shape."""

    fields: object


def map_forms(fn, form):
    if not isinstance(form, Of):
        return fn(form)
    if isinstance(form.fields, dict):
        return Of({key: map_forms(fn, item) for key, item in form.fields.items()})
    return Of(tuple(map_forms(fn, item) for item in form.fields))


def shapes(form):
    found = []
    map_forms(found.append, form)
    return found


def stacked(rows):
    if isinstance(rows[0], tuple):
        return tuple(stacked(list(column)) for column in zip(*rows, strict=True))
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return list(rows)


def unstacked(batch):
    if isinstance(batch, tuple):
        return list(zip(*map(unstacked, batch), strict=True))
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in unstacked(tuple(batch.values()))]
    return list(batch)


def total(element):
    """The sum of an element's numbers, for arrays and for the model's lists alike."""
    if isinstance(element, dict):
        element = tuple(element.values())
    if isinstance(element, (tuple, list)):
        return sum(map(total, element))
    return int(element.sum()) if hasattr(element, "sum") else element
