"""`decode_numpy`."""

import io
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from numpy.lib.format import MAGIC_PREFIX, read_array

from feedline._core.chainable import D
from feedline._core.spec import Spec, SpecMismatch, common_spec, spec_of
from feedline._core.values import UnfitValue, plain
from feedline._ops.decoding.decoder import Decoder, one_field, raising_or_skipping
from feedline._ops.field_step import SkipsUnfitRows
from feedline._ops.named_fields import Place
from feedline.errors import printable


def decode_numpy(self: D, field: Place = None, *, on_error: str = "raise") -> D:
    """Replaces a field's bytes, which are one `.npy` file, with its array. It uses all cores.

    The spec is observed on a few files. Arrays of Python objects are refused: loading them could
    run code. `on_error="skip"` leaves out and counts damaged files, and makes a stream.

    >>> import io
    >>> np.save(file := io.BytesIO(), np.ones((2, 3), "int16"))
    >>> fl.from_arrays({"scan": [file.getvalue()]}).decode_numpy("scan").element_spec
    {'scan': Spec((2, 3), 'int16')}
    """
    name, plan = "decode_numpy", self._plan
    kind = raising_or_skipping(plan, on_error, name, DecodeNumpy, _DecodeOrSkip)
    return self._then(kind(plan, one_field(field, name, "a file")).checked())


@dataclass(frozen=True, eq=False, repr=False)
class DecodeNumpy(Decoder):
    """Reads each row's `.npy` file."""

    name = "decode_numpy"
    spec_is_observed = True

    def decoded_spec(self) -> Spec:
        specs, reason = [], "is in no row"
        for content in self.sampled_contents():
            try:
                specs.append(spec_of(self.decode(content, None)))
            except UnfitValue as unfit:
                reason = unfit.reason
        if not specs:
            raise UnfitValue(f"has no spec, for in the first rows it {reason}")
        with suppress(SpecMismatch):
            common: Spec = common_spec(specs)
            return common
        kinds = " and ".join(dict.fromkeys(map(str, specs)))
        raise UnfitValue(f"holds arrays that no single spec covers: {kinds}.\n  Convert in a map.")

    def decode(self, content: bytes, rng: Any) -> Any:
        if not content.startswith(MAGIC_PREFIX):
            is_npz = content.startswith(b"PK")
            advice = "\n  For an .npz, choose an array in a map: np.load(io.BytesIO(data))[name]."
            raise UnfitValue(f"is no .npy file: it starts with {content[:8]!r}.{advice * is_npz}")
        try:
            array = read_array(stream := io.BytesIO(content), allow_pickle=False)
        except Exception as error:  # NumPy lets its tokenizer's errors through.
            if "allow_pickle" in str(error):
                raise UnfitValue(
                    "holds pickled objects, and loading those could run code."
                ) from None
            raise UnfitValue(f"is cut short or damaged: {printable(str(error)[:200])}.") from None
        if content.startswith(MAGIC_PREFIX, stream.tell()):
            raise UnfitValue("holds several arrays, one after another.\n  Read them in a map.")
        return plain(array)[()]


class _DecodeOrSkip(SkipsUnfitRows, DecodeNumpy):
    """`decode_numpy` with `on_error="skip"`."""
