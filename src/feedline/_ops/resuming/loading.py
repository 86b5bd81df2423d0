"""Loads a state, and carries its position over to a plan with other settings.

The plan is first given the saved settings, so that all else is checked as strictly as ever. The
rest of the epoch then runs in a plan with `Changed` steps, which later states describe in turn.
"""

from dataclasses import replace
from typing import Any

from feedline._core.node import Node, walk
from feedline._core.passes import rewrite
from feedline._ops.resuming.changed_steps import Realigned, Reweighted
from feedline._ops.resuming.positions import realigned, reweighted
from feedline._runtime import saved_state
from feedline._runtime.conversion import changed_steps, is_within_epoch
from feedline._runtime.run import Progress
from feedline.errors import StateError


def load(state: Any, plan: Node, *, strict: bool) -> tuple[Progress, int]:
    """As `saved_state.load`. The progress has `plan` itself, unless the epoch needs another."""
    state = saved_state.checked_form(state)
    seeds = [(node.seed, node.seed.value) for node in walk(plan) if node.seed is not None]
    try:
        try:
            saved_plan = _as_saved(plan, state["steps"], strict)
            _ = saved_plan.length
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise StateError(f"The state is damaged: a step does not fit ({error}).") from None
        progress, next_batch = saved_state.load(state, saved_plan)
        if not strict:
            progress = _carried_over(progress, plan)
    except BaseException:
        for seed, value in seeds:
            seed.value = value
        raise
    return progress, next_batch


def _changeable(settings: dict[str, Any]) -> dict[str, Any]:
    chosen = {key: settings[key] for key in saved_state.CHANGEABLE.intersection(settings)}
    return {key: tuple(v) if isinstance(v, list) else v for key, v in chosen.items()}


def _settings_of(node: Node) -> dict[str, Any]:
    return _changeable(node.settings()) if node.inputs else {}  # A source's would read its data.


def _as_saved(plan: Node, steps: list[dict[str, Any]], strict: bool) -> Node:
    """With the `Changed` steps of the state, and unless `strict`, with its settings."""
    saved = [
        (_changeable(step), following.get("history"))
        for step, following in zip(steps, [*steps[1:], {}], strict=True)
        if _changeable(step)
    ]
    if len(saved) != sum(bool(_settings_of(node)) for node in walk(plan)):
        return plan  # It is another pipeline, which loading will report.

    def restored(node: Node) -> Node:
        if not (own := _settings_of(node)):
            return node
        settings, history = saved.pop(0)
        if not strict and settings != own and settings.keys() == own.keys():
            node = _with_settings(node, settings)
        return _followed(node, history)

    return rewrite(plan, restored)


def _with_settings(node: Any, settings: dict[str, Any]) -> Any:
    if (weights := settings.get("weights")) is not None:
        return node.weighted(weights) if len(weights) == len(node.parts) else node
    if "batch_size" in settings:
        return replace(node, size=settings["batch_size"])
    sizes, budget = settings["bucket_batch_sizes"], settings["max_tokens"]
    return replace(node, rules=replace(node.rules, sizes=sizes, max_tokens=budget))


def _followed(node: Any, history: Any) -> Node:
    kind = Reweighted if "weights" in node.settings() else Realigned
    return node if history is None else kind(node, history, origin=node.origin)


def _carried_over(old: Progress, plan: Node) -> Progress:
    """The same place in `plan`, which differs from `old.plan` in changeable settings alone."""
    if not is_within_epoch(old):
        return Progress(plan, old.epoch)
    followers = {node.input: node for node in changed_steps(old.plan)}
    olds: Any = iter([node for node in walk(old.plan) if _settings_of(node)])
    position = old.position

    def changed(new: Any) -> Any:
        nonlocal position
        if not _settings_of(new):
            return new
        was = next(olds)
        step = followers.get(was, was)
        is_same = _settings_of(was) == _settings_of(new)
        if "weights" in was.settings():
            history = step.settings().get("history")
            return _followed(new, history) if is_same else reweighted(old, step, was, new)
        if is_same and step is was:
            return new
        new, position = realigned(old, step, was, new)
        return new

    plan = rewrite(plan, changed)
    if isinstance(plan.length, int):
        position = plan.length if old.position == old.plan.length else min(position, plan.length)
    return Progress(plan, old.epoch, position, old.stream)
