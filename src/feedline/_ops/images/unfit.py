"""The local fact about a bad picture. Whoever catches it adds the step, the field and the row."""

from typing import Any

from feedline._core.spec import describe


class Unfit(Exception):
    """`why` continues a sentence about the part: "image", "boxes", or a mask's number."""

    def __init__(self, why: str, part: str | int = "image") -> None:
        super().__init__(why)
        self.why, self.part = why, part


def kind_of(value: Any) -> str:
    has_spec = hasattr(value, "dtype") or isinstance(value, (tuple, dict))
    return describe(value) if has_spec else "None" if value is None else type(value).__name__
