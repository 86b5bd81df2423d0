"""Decides how features are read: from a census alone, or from a census and the user's schema."""

from __future__ import annotations

from collections import Counter

from feedline._core.spec import Spec
from feedline._formats.misspelling import likely_meant
from feedline._formats.tfrecord.census import Census
from feedline._formats.tfrecord.decode import READ_RAW, Examples
from feedline._formats.tfrecord.feature import CONTEXT, LISTS, Feature
from feedline._formats.tfrecord.layout import KIND_NAMES, Layout
from feedline._kernels.examples import ANY, FeatureStats, Field, Kind, parse_examples
from feedline._storage.files import listed
from feedline.errors import DataError, PlanError

_DTYPES: dict[int, type | str] = {Kind.BYTES: bytes, Kind.FLOAT: "float32", Kind.INT: "int64"}

Decided = tuple[Examples, list[str]]
"""With notes for `explain`."""


def inferred(census: Census, *, streams: bool, skips: bool) -> Decided:
    """A stream's census may have passed over bad records: reading them will raise, or skip."""
    tallies = [tally for tally in census.tallies.values() if _is_feature(tally)]
    _check_examples(census, tallies, streams, skips)
    layouts, known, untyped, optional = {}, [], [], []
    for tally in sorted(tallies):
        name = tally.name.decode()
        if _tally_of(census, name, None) is not tally:
            known.append(Field(tally.name, tally.is_list, Kind.UNSET))
            continue
        kind = _kind(census, tally, skips)
        untyped += [name] * (kind == Kind.UNSET)
        least, most = tally.sizes
        fixed = least == most > 0 and (tally.is_list or tally.records == census.records)
        optional += [name] * (most == 1 and not fixed and not tally.is_list)
        shape = (None,) * tally.is_list + ((None,) if not fixed else (most,) * (most > 1))
        layouts[name] = Layout(name, Spec(shape, _DTYPES.get(kind, "float32")), tally.is_list)
    which = "all" if census.whole else "a sample of"
    notes = [f"The schema is inferred from {which} {census.records:,} records."]
    if optional:
        notes.append(
            f"Lists, as some records have no value: {listed(optional)}. For single values, give "
            "schema= an fl.Feature((), dtype, default=...) for each."
        )
    if untyped:
        notes.append(f"Empty float32, as no record gives them a type: {listed(untyped)}.")
    return Examples(layouts, tuple(known), streams, not census.whole), notes


def _is_feature(tally: FeatureStats) -> bool:
    """Another message may parse by accident. Its parts then pass for names, with no kind."""
    try:
        name = tally.name.decode()
    except UnicodeDecodeError:
        return False
    return _is_typed(tally) or (name != "" and min(name) >= " ")


def _is_typed(tally: FeatureStats) -> bool:
    return tally.kinds > 1 << Kind.UNSET


def _check_examples(
    census: Census, features: list[FeatureStats], streams: bool, skips: bool
) -> None:
    if census.unparsed and (census.overflowed or not (streams and features)):
        raise census.why_unparsed()
    odd = [tally.name for tally in census.tallies.values() if not _is_feature(tally)]
    if (odd and not streams) or (census.records and not features):
        found = f"a feature would be named {odd[0][:40]!r}" if odd else "no record has a feature"
        more = f" (and {len(census.files) - 1:,} more)" * (len(census.files) > 1)
        raise DataError(
            f"{census.files[0].path}{more} does not hold Example or SequenceExample records: "
            f"read as such, {found}.\n  {READ_RAW}"
        )
    if census.damage and not (features or skips):
        raise census.damage


def _tally_of(census: Census, name: str, part: str | None) -> FeatureStats | None:
    """What `name` means. Where it has no type in one part, it means the other."""
    sides = (False, True) if part is None else (part == LISTS,)
    found = [tally for side in sides if (tally := census.tallies.get((name.encode(), side)))]
    typed = list(filter(_is_typed, found))
    if len(typed) > 1:
        raise DataError(
            f"{name!r} is both in the context and among the feature lists of "
            f"{census.files[0].path}{' or the files after it' * (len(census.files) > 1)}, and the "
            "two share one dict.\n  Give each a field of its own: schema={"
            f"{name!r}: fl.Feature(shape, dtype, part={CONTEXT!r}), {name + '_steps'!r}: "
            f"fl.Feature(shape, dtype, name={name!r}, part={LISTS!r})}}."
        )
    return (typed or found)[-1] if found else None


def _kind(census: Census, tally: FeatureStats, skips: bool) -> int:
    firsts = sorted((place, kind) for kind, place in enumerate(tally.first_with, 1) if place >= 0)
    if not firsts:
        return next((kind for kind in _DTYPES if tally.kinds >> kind & 1), Kind.UNSET)
    if len(firsts) == 1:
        return firsts[0][1]
    if skips:  # The odd records are left out, and the very first may be one of them.
        return min((kind for _, kind in firsts), key=lambda kind: _misfits(census, tally, kind))
    (place, kind), (other_place, other) = firsts[:2]
    raise DataError(
        f"Feature {tally.name.decode()!r} has {KIND_NAMES[other]} values in "
        f"{census.name_of(other_place)}, but {KIND_NAMES[kind]} values in {census.name_of(place)}."
        '\n  Leave the feature out with schema=, or the odd records with on_error="skip".'
    )


def _misfits(census: Census, tally: FeatureStats, kind: int) -> int:
    fields = [Field(tally.name, tally.is_list, kind)]
    return sum(len(parse_examples(*records, fields, False, False)[1]) for records in census.kept)


def given(schema: dict[str, Spec], census: Census, step: str, allow_missing: bool) -> Decided:
    layouts, strays, absent = {}, [], []
    for key, spec in schema.items():
        name, part = (spec.name, spec.part) if isinstance(spec, Feature) else (None, None)
        name = key if name is None else name
        tally = _tally_of(census, name, part)
        if part is None and (tally is None or not _is_typed(tally)):
            # Only a feature list can vary along its second axis.
            is_list = None in spec.shape[1:] or bool(tally and tally.is_list)
            strays.append(Field(name.encode(), not is_list, Kind.INT, 0))
        else:
            is_list = tally.is_list if tally else part == LISTS
        absent += [name] * (tally is None)
        kinds = tally.kinds & ~(1 << Kind.UNSET) if tally else 0
        layouts[key] = Layout(name, spec, is_list, has_integers=kinds == 1 << Kind.INT)
        layouts[key].check(step)
    used = Counter(layout.field[:2] for layout in layouts.values())
    if twice := [name.decode() for (name, _), count in used.items() if count > 1]:
        raise PlanError(f"{step} reads {twice[0]!r} twice.\n  Copy the field in a map.")
    names = {name for name, _ in used}
    others = sorted({n.decode(errors="replace") for n, _ in census.tallies if n not in names})
    notes = [f"Features that schema= leaves out: {listed(others)}."] * bool(others)
    if absent and census.records:
        notes.append(f"In none of {census.records:,} records: {listed(absent)}.")
        if not allow_missing:
            _refuse_mistaken_names(layouts, absent, others, step)
    watched = tuple(field for field in strays if not census.whole and field[:2] not in used)
    return Examples(layouts, watched), notes


def _refuse_mistaken_names(
    layouts: dict[str, Layout], absent: list[str], others: list[str], step: str
) -> None:
    """A mistyped name, or a file of other messages, would give empty rows and defaults alone."""
    lacking = set(absent)
    optional = [x.name for x in layouts.values() if x.name in lacking and not x.field.required]
    for name in optional:
        meant = likely_meant(name, others)
        if meant or len(optional) == len(layouts):
            hint = f"Did you mean {meant!r}?" if meant else "No other field was found either."
            raise PlanError(
                f"{step} found no record with the feature {name!r}, so it would have no values. "
                f"{hint}\n  If these files just lack it, pass allow_missing=True."
            )


def contradicts(census: Census, layout: Layout) -> bool:
    """Whether the census of every record shows that some record does not fit."""
    field = layout.field
    tally = census.tallies.get(field[:2])
    if field.required and census.records > (tally.records if tally else 0):
        return True
    if tally is None:
        return False
    kinds = {kind for kind, place in enumerate(tally.first_with, 1) if place >= 0}
    steps = {field.steps} if field.steps == ANY or not field.is_list else set(tally.steps)
    sizes = tally.sizes if tally.steps[1] else ()
    return bool(kinds - {field.kind}) or steps != {field.steps} or not all(map(field.allows, sizes))
