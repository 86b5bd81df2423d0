"""`packed-attention`."""

from feedline._adapters.probes.packs import PAD_INSTEAD, attends_across, small_packs
from feedline._checks.context import Context, Part, declare, each_part


@declare(each_part, finds=["packed-attention"], silenced_by=["packed-attention"])
def check_attention(context: Context, part: Part) -> None:
    probe, report = context.probe, context.report
    if probe is None or part.trial is None or (packs := small_packs(part.trial.batch)) is None:
        return
    try:
        verdict = attends_across(probe.forward, packs)
    except Exception:  # It may take rows of one length only.
        verdict = None
    subject = f"the examples in a pack of {part.name}"
    if verdict is None:
        report.not_checked.append(f"Whether the model keeps {subject} apart.")
    elif not verdict:
        report.sampled.append(f"The model keeps {subject} apart.")
    else:
        # Without position_ids, the user may mean documents to see each other, as in pretraining.
        is_meant_apart = "position_ids" in packs
        fix = "For a model of transformers, add as_causal_lm() after batch. In your own, mask "
        fix += "attention by segment_ids."
        if is_meant_apart:
            has_both = "use_cache" in packs and "attention_mask" not in packs
            by_hand = "Pass use_cache=False and no attention_mask, as as_causal_lm() does."
            fix = PAD_INSTEAD if has_both else by_hand
        report.add(
            "packed-attention",
            is_meant_apart,
            f"The model lets {subject} attend to each other: changing the tokens of one changes "
            "its outputs for the next.",
            fix,
        )
