"""The `Trainer` of transformers, for Feedline's datasets. It needs the `huggingface` extra."""

from feedline._adapters.huggingface import Trainer

__all__ = ["Trainer"]
