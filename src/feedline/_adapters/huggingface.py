"""A `Trainer` of transformers that takes Feedline's batches."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import get_last_checkpoint

from feedline._adapters.entry import Loader
from feedline._adapters.probes.fields import with_attention_mask
from feedline._adapters.probes.probe import no_side_effects
from feedline._adapters.probes.trial import PAD_INSTEAD, attends_across, small_packs
from feedline._core.node import unit_of
from feedline._core.padded import Padded
from feedline._core.positions import Unknown
from feedline._core.spec import describe
from feedline._cursor import Positioned
from feedline._ops.sequences.causal_lm import IGNORED
from feedline._runtime.looking import large_blocks
from feedline.errors import PlanError, StateError

STATE_FILE = "feedline_state.json"


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, which also takes batched datasets of Feedline.

    Each batch is a dict for `model(**batch)`, such as `as_causal_lm` makes. It is the batch of all
    ranks together, and is shared out among them here. The arguments for batch sizes, workers and
    collating have no effect on it.

    Each checkpoint holds the data's position, from which `resume_from_checkpoint` goes on exactly.
    Evaluation counts each row once, and its loss is the mean over all labels.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        # transformers would refuse a stream, whose steps `train` can count.
        train_dataset = _without_loader(train_dataset)
        theirs = None if isinstance(train_dataset, Positioned) else train_dataset
        super().__init__(model, args, data_collator, theirs, *others, **options)
        self.train_dataset = train_dataset
        self._training: _Batches | None = None
        self._evaluation: _Evaluation | None = None
        self._epochs_per_step: float | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. Without `max_steps`, a stream's epochs are first read and counted."""
        self._training, self._epochs_per_step, max_steps = None, None, self.args.max_steps
        if isinstance(self.train_dataset, Positioned):
            self._training = batches = self._batches(self.train_dataset, "train_dataset")
            if resume_from_checkpoint is True:
                resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
            if resume_from_checkpoint in (None, False, True) or self.args.ignore_data_skip:
                batches.data.set_epoch(0)
            else:
                _load_position(batches.data, Path(resume_from_checkpoint))
            self._refuse_attention_across_packs(batches)
            if max_steps <= 0 and isinstance(batches.data._plan.length, Unknown):
                self.args.max_steps = self._count_steps(batches)
                self._epochs_per_step = self.args.num_train_epochs / max(1, self.args.max_steps)
        # After `evaluate`, accelerate would not wrap the model, and each rank would train alone.
        if self.args.world_size > 1 and self.model_wrapped is self.model and not self._is_spread:
            self.model._is_accelerate_prepared = False
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.max_steps = max_steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # From the last checkpoint of a run, transformers would take one step more.
        if self._training is not None and self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def log(self, logs: Any, *args: Any, **kwargs: Any) -> None:
        # transformers takes all steps for one epoch of a stream, and counts anew when it resumes.
        if self._epochs_per_step is not None:
            self.state.epoch = self.state.global_step * self._epochs_per_step
        super().log(logs, *args, **kwargs)

    @property
    def _is_spread(self) -> bool:
        """Whether the weights are spread over the ranks, so that only a wrapped model runs."""
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled)

    def _batches(self, data: Any, name: str) -> _Batches:
        if not data._plan.batch_depth:
            raise PlanError(
                f"Trainer needs batches as {name}, but {data._plan.label} gives "
                f"{unit_of(data._plan)}.\n  Add batch, padded_batch, or pack and batch, with the "
                "size for all ranks together."
            )
        if self.args.world_size > 1 and data._plan.world is None:
            if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
                raise PlanError(
                    f"Trainer cannot share out {name} where several ranks work on the same rows.\n"
                    "  Add distribute(rank=, world_size=), with those of the data-parallel group."
                )
            data = data.distribute(remainder="pad")
        return _Batches(data, name, self)

    def _count_steps(self, batches: _Batches) -> int:
        """A shuffled stream of packs or buckets has another number of batches in each epoch."""
        plan, epochs, steps = batches.data._cursor.prepared()[1], self.args.num_train_epochs, 0
        for epoch in range(math.ceil(epochs)):
            count = sum(map(len, large_blocks(plan, epoch)))
            updates = math.ceil(count / self.args.gradient_accumulation_steps)
            steps += math.ceil(updates * min(1, epochs - epoch))
        return steps

    def _refuse_attention_across_packs(self, batches: _Batches) -> None:
        first = _from_the_start(batches.data).peek()
        packs = small_packs(first.data if isinstance(first, Padded) else first)
        if packs is None or "position_ids" not in packs or self._is_spread:
            return

        def forward(batch: Any) -> Any:
            inputs = batches.arguments({key: torch.as_tensor(v) for key, v in batch.items()})
            return self.model(**self._prepare_input(inputs))[0].float().cpu().numpy()

        modes = {module: module.training for module in self.model.modules()}
        try:
            with no_side_effects(), torch.no_grad():
                self.model.eval()
                attends = attends_across(forward, packs)
        except Exception:  # Training will tell, if it fails there too.
            attends = None
        finally:
            for module, mode in modes.items():
                module.training = mode
        if attends:
            raise PlanError(
                f"{type(self.model).__name__} lets the examples in a pack of train_dataset attend "
                f"to each other.\n  {PAD_INSTEAD}"
            )

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Positioned):
            return super().get_train_dataloader()
        return self._training or self._batches(self.train_dataset, "train_dataset")

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Not in `on_save`, which comes after older checkpoints have been deleted.
        if self._training is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self._training.data.state_dict()), "utf-8")
        super()._save_checkpoint(model, trial)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        is_filler = isinstance(inputs, _Filler)
        # Evaluation weighs each rank's own mean.
        items = num_items_in_batch if self._evaluation is None else None
        result = super().compute_loss(model, inputs, return_outputs, items)
        return 0 * torch.nan_to_num(result) if is_filler and not return_outputs else result

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = _without_loader(self.eval_dataset[data] if isinstance(data, str) else data)
        if not isinstance(data, Positioned):
            return super().get_eval_dataloader(eval_dataset)
        return self._batches(_from_the_start(data), "eval_dataset")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset := _without_loader(test_dataset), Positioned):
            return super().get_test_dataloader(test_dataset)
        return self._batches(_from_the_start(test_dataset), "test_dataset")

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        given = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(*given)
        if self.args.batch_eval_metrics or "loss" in self.args.include_for_metrics:
            raise PlanError(
                "Trainer cannot evaluate Feedline's batches with batch_eval_metrics, or with "
                "'loss' in include_for_metrics.\n  To save memory, use "
                "preprocess_logits_for_metrics."
            )
        self._evaluation = evaluation = _Evaluation(self.accelerator)
        self.gather_function = evaluation.gathered
        try:
            output = super().evaluation_loop(*given)
        finally:
            self._evaluation, self.gather_function = None, self.accelerator.gather_for_metrics
        loss, labels, rows = evaluation.totals()
        if labels:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / labels
        return output._replace(num_samples=int(rows))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is None:
            return loss, *others
        self._evaluation.add(inputs, loss)
        return None, *others


def _without_loader(data: Any) -> Any:
    """transformers would take the batches of `to_torch()` for rows, and batch them again."""
    return data._dataset if isinstance(data, Loader) else data


def _from_the_start(data: Positioned) -> Any:
    """The same data at epoch 0. Reading it moves no other dataset."""
    return type(data)(data._plan)


def _load_position(data: Any, folder: Path) -> None:
    try:
        data.load_state_dict(json.loads((folder / STATE_FILE).read_text("utf-8")))
    except (OSError, ValueError, StateError) as error:
        cause = str(error).partition("\n")[0]  # Its own cures are not open to Trainer's users.
        raise StateError(
            f"Trainer cannot load the data's position in {folder}: {cause}\n  Trainer counts "
            "steps, so it cannot resume with another batch size, other mix weights or other data. "
            "Build the dataset as it was.\n  To change it, load the model from that folder with "
            "from_pretrained, and start a new run. To keep the optimizer and the count of steps, "
            "and start the data afresh, set ignore_data_skip=True."
        ) from None


class _Filler(dict[str, Any]):
    """A row that counts for nothing, for a rank that has none of a batch but must take its step."""


def _has_token_labels(batch: Mapping[str, Any]) -> bool:
    labels = batch.get("labels")
    return labels is not None and labels.ndim > 1 and not labels.is_floating_point()


class _Batches:
    """A rank's batches, as a loader for `Trainer`."""

    def __init__(self, data: Any, name: str, trainer: Trainer) -> None:
        self.data, self.name, self.loader = data, name, data.to_torch()
        self.model = trainer.model
        attention = getattr(getattr(trainer.model, "config", None), "_attn_implementation", None)
        self.uses_flash = "flash" in str(attention)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Without a length, `Trainer` counts epochs from 0 again when it resumes."""
        if isinstance(self.data._plan.length, int):
            self.data.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        with closing(iter(self.loader)) as batches:
            for batch in batches:
                yield self.arguments(batch)

    def arguments(self, batch: Any) -> Any:
        batch, real = batch if isinstance(batch, Padded) else (batch, None)
        if not isinstance(batch, dict):
            raise PlanError(
                f"Trainer needs each batch of {self.name} to be a dict for model(**batch), but "
                f"they are {describe(self.data.peek())}.\n  Add as_causal_lm(), or a map."
            )
        batch = with_attention_mask(self.model, batch)
        if real is not None and not real.all():
            batch = _real_rows(batch, int(real.sum()))
        if "use_cache" in batch:
            batch["use_cache"] = bool(torch.as_tensor(batch["use_cache"]).any())
            if self.uses_flash and "position_ids" in batch:
                batch.update(_flash_bounds(batch["position_ids"]))
        return batch


def _real_rows(batch: dict[str, Any], count: int) -> dict[str, Any]:
    rows = {
        key: value[: max(count, 1)] if np.ndim(value) else value for key, value in batch.items()
    }
    if not count and _has_token_labels(rows):
        rows["labels"] = torch.full_like(rows["labels"], IGNORED)
    return rows if count else _Filler(rows)


def _flash_bounds(positions: Any) -> dict[str, Any]:
    """Flash attention finds the examples from their positions only in a batch of one row."""
    starts = torch.nonzero(positions.reshape(-1) == 0).reshape(-1)
    bounds = torch.cat([starts, starts.new_tensor([positions.numel()])]).to(torch.int32)
    longest = int(bounds.diff().max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


class _Evaluation:
    """Sums one evaluation's loss, and gathers its rows, of which the ranks may have any number."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator
        self.loss, self.labels, self.rows = 0.0, 0, 0
        self.latest_rows = 0

    def add(self, batch: Mapping[str, Any], loss: Any) -> None:
        self.latest_rows = 0 if isinstance(batch, _Filler) else find_batch_size(batch)
        labels = self.latest_rows
        if _has_token_labels(batch):
            labels = int((batch["labels"] != IGNORED).sum())
        self.rows += self.latest_rows
        if loss is not None and labels:
            self.loss, self.labels = self.loss + labels * loss.item(), self.labels + labels

    def gathered(self, tensors: Any) -> Any:
        counts = gather_object([self.latest_rows])

        def real_rows(tensor: Any) -> Any:
            filled = self.accelerator.pad_across_processes(tensor.contiguous(), dim=0)
            parts = self.accelerator.gather(filled).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return recursively_apply(real_rows, tensors)

    def totals(self) -> list[float]:
        each = gather_object([(self.loss, self.labels, self.rows)])
        return [sum(values) for values in zip(*each, strict=True)]
