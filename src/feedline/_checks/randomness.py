"""Checks on order and chance: too little in training, and too much in evaluation or among ranks."""

import pickle
from collections import Counter
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import numpy as np

from feedline._checks.context import (
    UNTIL_SOUND,
    Context,
    Part,
    declare,
    each_held_out,
    each_part,
    train_only,
)
from feedline._checks.findings import ReportBuilder
from feedline._checks.plans import cuts_among, hides_steps, is_generator, live_steps, reshuffles
from feedline._checks.reading import OutOfTime
from feedline._checks.scan import Targets
from feedline._core.digest import digest
from feedline._core.node import Node, walk
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Purpose
from feedline._core.structure import Array, field_name
from feedline._ops.global_seeds import global_states
from feedline._ops.row_values import codes_of
from feedline._runtime.looking import first_elements

_UNBATCHED_RUN = 32
_MOST_ROWS = 5000
_DRAWING = (Purpose.DRAWS, Purpose.RESAMPLE)


@declare(train_only, finds=["frozen-randomness"], **UNTIL_SOUND)
def check_frozen(context: Context, train: Part) -> None:
    report = context.report
    if context.epochs == 1 and not any(step.row_mapping.repeats_passes for step in train.steps):
        return
    is_reshuffled = any(map(reshuffles, live_steps(train.plan)))
    # A fixed order that is then cut is a way to split.
    cuts = cuts_among(train.steps) + [step for step in train.steps if step.row_mapping.stride]
    is_cut = {step for cut in cuts for step in walk(cut.inputs[0])}
    for cache in (step for step in train.steps if step.row_mapping.keeps_first_epoch):
        for step in walk(cache.inputs[0]):
            if step.purpose in _DRAWING or (reshuffles(step) and not is_reshuffled):
                return _report_cached(cache, step, report)
        if (function := _hidden_randomness(train, cache.inputs[0])) is not None:
            return _report_cached(cache, function, report)
    for step in _shuffles(train):
        if not (step.row_mapping.by_epoch or is_reshuffled or step in is_cut):
            return report.warn(
                "frozen-randomness",
                f"{step.label} gives train the same batches in every epoch.",
                "Leave out reshuffle_each_iteration=False.",
            )
    for step in train.steps:
        if is_generator(step) or hides_steps(step):
            return report.not_checked.append(f"frozen-randomness: the steps within {step.label}.")
    # Python's own generators may be at work within a function of tf.data.
    line = "frozen-randomness: no random step of train repeats in every epoch."
    report.cover(train.library != "tf", line)


def _shuffles(part: Part) -> list[Node]:
    return [step for step in part.steps if step.purpose is Purpose.SHUFFLE]


def _report_cached(cache: Node, step: Node, report: ReportBuilder) -> None:
    what = "order" if step.purpose is Purpose.SHUFFLE else "draws"
    report.warn(
        "frozen-randomness",
        f"{cache.label} keeps the first epoch of {step.label}, so every epoch of train has the "
        f"same {what}.",
        f"Move {step.name} after {cache.name}.",
    )


@declare(each_held_out, finds=["random-evaluation"], **UNTIL_SOUND)
def check_evaluation(context: Context, held: Part) -> None:
    report = context.report
    live = live_steps(held.plan)
    # Draws that are seeded and cached are one fixed set, such as negatives to rank against.
    drawn = [step for step in held.steps if step.purpose in _DRAWING]
    changing = (step for step in drawn if step in live or (step.seed and step.seed.drawn))
    step = next(changing, None) or _hidden_randomness(held, held.plan)
    if step is None:
        report.sampled.append(f"random-evaluation: no changing draws were seen in {held.name}.")
        return
    if step.row_mapping.kind is Kind.GROUP:  # Masked language models are scored on such draws.
        return report.not_checked.append(f"random-evaluation: the draws of {step.label}.")
    report.warn(
        "random-evaluation",
        f"{held.name} goes through {step.label}, which is random, so its score is not that of "
        "the real data.",
        f"{'Resample' if step.purpose is Purpose.RESAMPLE else 'Augment'} train alone, after "
        "the split. If the draws belong there, seed and cache() them.",
    )


@declare(each_held_out, finds=["shuffled-test"], **UNTIL_SOUND)
def check_order(context: Context, held: Part) -> None:
    # This sampler is PyTorch's usual way to split, so its order is no choice of the user's.
    if held.name != "test" or (held.sampling and held.sampling.sampler == "SubsetRandomSampler"):
        return
    # A shuffle before the last cut only decides which rows the part has.
    cuts = [step for step in held.steps if step.row_mapping.keeps or step.row_mapping.stride]
    earlier = {step for cut in cuts for step in walk(cut)} | set(context.train.steps)
    shuffles = [s.label for s in held.steps if s.purpose is Purpose.SHUFFLE and s not in earlier]
    if culprit := held.sampling.loader if held.sampling else next(iter(shuffles), None):
        context.report.warn(
            "shuffled-test",
            f"test is shuffled by {culprit}, so its predictions do not line up with its rows.",
            held.cure(
                "Leave that shuffle out.",
                torch="Read it in order: shuffle=False, and a Subset in place of a sampler.",
            ),
        )


@declare(train_only, finds=["global-randomness"], silenced_by=["frozen-randomness"])
def check_globals(context: Context, train: Part) -> None:
    """Other libraries' datasets promise no exact resuming, so they may draw as they like."""
    if train.library != "feedline":
        return
    before, step = _plain_states(), None
    with suppress(Exception):  # It may lie in a row that train does not use.
        step = _hidden_randomness(train, train.plan)
    if step is None:
        return
    call = "random_map" if step.row_mapping.transforms_rows else step.name
    cause = "draws from the global generators of Python, NumPy or PyTorch"
    fix = f"Use {call}(..., seed_globals=True, seed=0)."
    if _plain_states() == before:
        cause = "gives other results for the same rows, as with a generator of its own"
        fix = "Do its draws in a random_map, and make or seed that generator from rng in each call."
    message = f"{step.label} {cause}, so a resumed run gets other draws than an unbroken one."
    context.report.warn("global-randomness", message, fix)


def _plain_states() -> list[Any]:
    python, numpy, *torch = global_states()
    return [python, pickle.dumps(numpy), *(state.tolist() for state in torch)]


def _hidden_randomness(part: Part, plan: Node) -> Node | None:
    """The first function that answers differently when asked twice, as with `np.random`."""
    for step in walk(plan) if part.unreadable is None and part.scan.first is not None else ():
        if not step.calls_user_code:
            continue
        if is_generator(step) or hides_steps(step):
            return None  # It may rightly give new data each time.
        with suppress(OutOfTime):
            count = 2 if step.batch_depth else 12
            one, two = (digest(*first_elements(part.readable(step), count)) for _ in range(2))
            if one != two:
                only_chooses = step.row_mapping.by_content and not step.row_mapping.transforms_rows
                return None if only_chooses else step
    return None


@declare(train_only, finds=["weak-shuffle"], reads=[Targets], **UNTIL_SOUND)
def check_mixing(context: Context, train: Part) -> None:
    report = context.report
    if train.is_loaded_by_others:
        report.not_checked.append("weak-shuffle: plain arrays are left to the framework's shuffle.")
        return
    shuffles, ordering = _shuffles(train), _last_to_order(train.plan)
    if train.sampling is not None and ordering.purpose is not Purpose.SHUFFLE:
        return report.proved.append("weak-shuffle: the rows of train are drawn at random.")
    if ordering.purpose is Purpose.SHUFFLE and not ordering.row_mapping.by_chunks:
        report.proved.append("weak-shuffle: all rows of train are permuted.")
        return
    size = train.scan.rows_per_step if train.is_batched else _UNBATCHED_RUN
    size = size if size >= 4 else _UNBATCHED_RUN
    classes = train.scan[Targets].classes
    for path, labels in classes.items():
        if (found := _poor_mix(codes_of(labels), size)) is not None:
            live = [step for step in shuffles if step in live_steps(train.plan)]
            cause, fix = _cause(train, live or shuffles, ordering)
            message = (
                f"A batch of train has {found[0]:.1f} classes of {field_name(path)}, and its "
                f"commonest makes up {found[1]:.0%}. Shuffled, it would be {found[2]:.1f} and "
                f"{found[3]:.0%}: the labels are in order, and {cause}."
            )
            return report.warn("weak-shuffle", message, fix)
    if not classes:
        report.not_checked.append("weak-shuffle: train has no class labels to judge by.")
    else:
        line = f"weak-shuffle: the classes of {train.scan.rows:,} rows of train are well mixed."
        is_one = all(len(set(labels[:100_000].tolist())) == 1 for labels in classes.values())
        if is_one and not train.scan.is_whole:
            report.not_checked.append("weak-shuffle: the rows that were read are all of one class.")
        elif ordering.row_mapping.by_chunks and not train.scan.is_whole:
            report.not_checked.append("weak-shuffle: only the first chunks of train were read.")
        else:
            report.cover(train.scan.is_whole, line)


def _poor_mix(codes: Array, size: int) -> tuple[float, float, float, float] | None:
    """Compares the batches with those of a true shuffle of the same rows."""
    count = min(len(codes) // size, 2000)
    if count < 3:
        return None
    batches = codes[: len(codes) // size * size].reshape(-1, size)
    chosen = np.linspace(0, len(batches) - 1, count).astype(int)
    mixed = np.random.default_rng(0).permutation(codes)[: count * size].reshape(count, size)
    (classes, top), (ideal_classes, ideal_top) = _variety(batches[chosen]), _variety(mixed)
    noise = 4 * ideal_top.std() / count**0.5 + 1 / size
    fewer = classes.mean() < 0.7 * ideal_classes.mean() - 4 * ideal_classes.std() / count**0.5
    if fewer or top.mean() - ideal_top.mean() > max(0.3 * (1 - ideal_top.mean()), 0.02) + noise:
        return classes.mean(), top.mean(), ideal_classes.mean(), ideal_top.mean()
    return None


def _variety(batches: Array) -> tuple[Array, Array]:
    """Each batch's number of classes, and the share of its commonest."""
    counts = [np.unique(batch, return_counts=True)[1] for batch in batches]
    return np.array(list(map(len, counts))), np.array(list(map(max, counts))) / batches.shape[1]


def _last_to_order(node: Node) -> Node:
    """The last shuffle of all rows, unless a later step joins datasets or spreads elements."""
    while node.inputs:
        mapping = node.row_mapping
        joins = len(node.inputs) > 1 and not mapping.pairs_inputs
        spreads = mapping.unstacks or mapping.cuts_windows or hides_steps(node)
        permutes = node.purpose is Purpose.SHUFFLE and node.indexed and not node.batch_depth
        if joins or spreads or permutes:
            break
        node = node.inputs[0]
    return node


def _cause(train: Part, shuffles: list[Node], ordering: Node) -> tuple[str, str]:
    on_rows = [step for step in shuffles if not step.batch_depth]
    if ordering.row_mapping.by_chunks:
        return (
            f"the buffer of {ordering.label} holds too few chunks for them",
            "Give it a larger buffer, or store the rows in a random order.",
        )
    if on_rows and on_rows[-1].row_mapping.by_chunks:
        return (
            f"no shuffle comes after {ordering.label}",
            f"Move shuffle_chunks after {ordering.name}.",
        )
    if on_rows and on_rows[-1] in walk(ordering):
        return f"no shuffle comes after {ordering.label}", f"Shuffle after {ordering.name}."
    if on_rows:
        return (
            f"the buffer of {on_rows[-1].label} is too small for them",
            train.cure(
                "Shuffle with a buffer that holds all rows. It takes least memory before decoding.",
                feedline="Shuffle before the step that makes a stream, or call materialize() "
                "before shuffle.",
            ),
        )
    if shuffles:
        return f"{shuffles[-1].label} only moves whole batches", "Shuffle before batch."
    fix = "Shuffle all rows before batching."
    return "no shuffle mixes them", train.cure(fix, torch="Give the DataLoader shuffle=True.")


@declare(each_part, finds=["ranks-disagree"], needs_rows=True)
def check_rank_order(context: Context, part: Part) -> None:
    """A generator whose order changes, from which ranks take rows by position."""
    report = context.report
    for cut in (step for step in part.steps if step.row_mapping.splits_among_ranks):
        if (cut.row_mapping.stride or (cut.world and cut.world.size)) == 1:
            continue
        unbatched = {node.inputs[0]: node for node in walk(cut) if node.row_mapping.unstacks}
        for source in filter(is_generator, walk(cut)):
            rows = unbatched.get(source, source)
            first = _digests(part, rows, 0.2, _MOST_ROWS)
            second = _digests(part, rows, 0.4, len(first))
            if second and second == first[: len(second)]:
                report.sampled.append(f"ranks-disagree: {source.label} gave one order twice.")
            elif _is_reordered(first, second):
                report.warn(
                    "ranks-disagree",
                    f"{source.label} yields its rows in another order on each call, and "
                    f"{cut.label} picks them by position. Unless every rank draws the same order, "
                    f"some rows of {part.name} reach several ranks and others none.",
                    "Yield the rows in one order, and follow from_generator with "
                    "shuffle(buffer_size, seed=0).",
                )
            else:  # New data on each call does no harm.
                report.not_checked.append(f"ranks-disagree: the order of {source.label}.")


def _digests(part: Part, step: Node, portion_of_time: float, count: int) -> list[str]:
    digests: list[str] = []
    part.clock.allow(portion_of_time)
    # A failure may lie beyond the rows that the part uses. Any other has been reported.
    with suppress(OutOfTime, Exception), closing(part.elements_of(step)) as elements:
        digests.extend(map(digest, islice(elements, count)))
    part.clock.allow(1)
    return digests


def _is_reordered(first: list[str], second: list[str]) -> bool:
    """Values that are drawn anew recur across two calls only as often as within them."""
    if first and Counter(first) == Counter(second):
        return True
    stayed = {one for one, other in zip(first, second, strict=False) if one == other}
    moved = len((set(first) & set(second)) - stayed)
    repeats = len(first) - len(set(first)) + len(second) - len(set(second))
    return moved >= 10 + 3 * repeats
