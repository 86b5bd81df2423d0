"""Builds protobuf by hand, in every spelling that the format allows."""

import struct

import numpy as np

from feedline._kernels.framing import checksums

BYTES, FLOAT, INT = 1, 2, 3
NAMES = [
    "a",
    "b",
    "id",
    "abc",
    "label",
    "image/id",
    "image/height",
    "é/" + "long" * 40,
    "n" * 17,
    "m" * 54,
]
INTEGERS = [0, 1, -1, 127, 128, 2**31, 2**32 + 5, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.5, float("inf"), -float("inf"), 2.0**-149, 2.0**127]


def varint(number, padding=0):
    number &= 2**64 - 1
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    groups = (groups + [0] * padding)[:10]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, content, padding=0):
    return varint(number << 3 | 2) + varint(len(content), padding) + content


def feature(kind, values):
    """As TensorFlow spells it."""
    if kind == BYTES:
        return field(kind, b"".join(field(1, value) for value in values))
    return field(kind, field(1, packed(kind, values)) if values else b"") if kind else b""


def packed(kind, values):
    return (
        b"".join(map(varint, values)) if kind == INT else struct.pack(f"<{len(values)}f", *values)
    )


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(**features):
    """Of lists of bytes, floats or integers."""
    kinds = {bytes: BYTES, float: FLOAT, int: INT}
    entries = (entry(k, feature(kinds[type(v[0])] if v else 0, v)) for k, v in features.items())
    return field(1, b"".join(entries))


def checksum(content):
    buffer = np.frombuffer(content, np.uint8)
    return checksums(buffer, np.array([0]), np.array([len(content)])).astype("<u4").tobytes()


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(payloads):
    return b"".join(header(len(payload)) + payload + checksum(payload) for payload in payloads)


def random_values(rng, kind, count):
    if kind == BYTES:
        return [rng.randbytes(rng.choice([0, 1, 4, 9, 9, 140])) for _ in range(count)]
    if kind == INT:
        return [
            rng.choice([*INTEGERS, rng.getrandbits(rng.randrange(1, 63))]) for _ in range(count)
        ]
    return [rng.choice([*FLOATS, float(np.float32(rng.gauss(0, 100)))]) for _ in range(count)]


class Dialect:
    """A writer that takes each liberty with probability `oddness`."""

    def __init__(self, rng, oddness):
        self.rng, self.oddness = rng, oddness

    def odd(self):
        return self.rng.random() < self.oddness

    def field(self, number, content):
        return field(number, content, self.odd())

    def unknown(self, depth=0):
        if not self.odd():
            return b""
        rng, tag = self.rng, self.rng.choice([4, 15, 16, 2**29 - 1]) << 3
        if depth < 3 and rng.random() < 0.3:
            inner = self.unknown(depth + 1) + field(1, b"not an entry") + self.unknown(depth + 1)
            return varint(tag | 3) + inner + varint(tag | 4)
        return rng.choice(
            [
                varint(tag) + varint(-5),
                varint(tag | 1) + rng.randbytes(8),
                field(tag >> 3, rng.randbytes(3)),
                varint(tag | 5) + rng.randbytes(4),
                varint(1 << 3 | 1) + rng.randbytes(8),  # A known number of the wrong type.
            ]
        )

    def message(self, fields):
        return b"".join(self.unknown() + part for part in fields) + self.unknown()

    def split(self, items):
        if not self.odd():
            return [items]
        cut = self.rng.randint(0, len(items))
        return [items[:cut], items[cut:]]

    def items(self, kind, values):
        if kind == BYTES:
            return [self.field(1, value) for value in values]
        fields = []
        for run in self.split(values):
            if self.odd():
                fields += [(b"\x08" if kind == INT else b"\x0d") + packed(kind, [v]) for v in run]
            elif run or self.odd():
                fields.append(self.field(1, packed(kind, run)))
        return fields

    def feature(self, kind, values):
        """Its fields: perhaps a list of another kind, which loses, and then lists that merge."""
        if not kind:
            return []
        other = kind % 3 + 1
        loser = [feature(other, random_values(self.rng, other, 2))] if self.odd() else []
        runs = self.split(values)
        return loser + [self.field(kind, self.message(self.items(kind, run))) for run in runs]

    def entry(self, name, value_fields):
        parts = [self.field(2, self.message(run)) for run in self.split(value_fields)]
        parts.insert(self.rng.randint(0, len(parts)) * self.odd(), self.field(1, name.encode()))
        return self.field(1, field(1, b"replaced") * self.odd() + b"".join(parts))

    def map(self, number, values):
        entries = [self.entry(name, fields) for name, fields in values.items()]
        if self.odd():
            self.rng.shuffle(entries)
        kind = self.rng.randint(1, 3)
        loser = feature(kind, random_values(self.rng, kind, self.rng.randint(1, 2)))
        loser = loser if number == 1 else field(1, loser)
        entries = [entry(name, loser) for name in values if self.odd()] + entries
        return [self.field(number, self.message(run)) for run in self.split(entries)]

    def record(self, context, lists):
        """`context` has a kind and values for each name, and `lists` a list of such pairs."""
        first = self.map(1, {name: self.feature(*pair) for name, pair in context.items()})
        steps = {
            name: [self.field(1, self.message(self.feature(*pair))) for pair in pairs]
            for name, pairs in lists.items()
        }
        second = self.map(2, steps) if lists else []
        return self.message(second + first if self.odd() else first + second)


def random_forms(rng, with_lists):
    """For each name: whether it is a feature list, its kind, and its size or None."""
    names = rng.sample(NAMES, rng.randint(1, 6))
    return {
        name: (
            with_lists and rng.random() < 0.5,
            rng.randint(1, 3),
            rng.choice([1, 1, 3, 40, None]),
        )
        for name in names
    }


def random_record(rng, forms):
    def pair(kind, size):
        if size is None and rng.random() < 0.15:
            return 0, []
        return kind, random_values(rng, kind, rng.randint(0, 4) if size is None else size)

    context, lists = {}, {}
    for name, (is_list, kind, size) in forms.items():
        if (is_list or size is None) and rng.random() < 0.15:
            continue
        if is_list:
            lists[name] = [pair(kind, size) for _ in range(rng.randint(0, 3))]
        else:
            context[name] = pair(kind, size)
    return context, lists
