"""The orders of docs/formats.md, written again in plain Python with none of Feedline's code."""

from itertools import count

from tests.contract.seed_reference import key_of, permutation

MIX, WHOLE = 6, 2**32


def tree(weights):
    """A source's number, or (the share that goes left, left, right)."""
    leaves = 1 << (len(weights) - 1).bit_length()
    level = [(w / max(weights), i) for i, w in enumerate([*weights, *[0] * leaves][:leaves])]
    while len(level) > 1:
        level = [
            (a + b, (min(max(round(a / (a + b or 1) * WHOLE), a > 0), WHOLE - (b > 0)), one, two))
            for (a, one), (b, two) in zip(level[::2], level[1::2], strict=True)
        ]
    return level[0][1]


def dealt(node, total):
    if isinstance(node, int):
        return [total]
    left = (total * node[0] + WHOLE // 2) // WHOLE
    return dealt(node[1], left) + dealt(node[2], total - left)


def rates(node, rate=1.0):
    if isinstance(node, int):
        return [rate]
    part = node[0] / WHOLE
    return rates(node[1], rate * part) + rates(node[2], rate * (1 - part))


def phase_length(root, sizes):
    for total in count():
        now, following = dealt(root, total), dealt(root, total + 1)
        for i, size in sizes.items():
            if now[i] == size and (total >= round(size / rates(root)[i]) or following[i] > size):
                return total


def mixed(sources, weights, seed, epoch, stop="all", earlier=0):
    waiting, weights, out = [list(source) for source in sources], list(weights), []
    while any(weights):
        root = tree(weights)
        length = phase_length(root, {i: len(waiting[i]) for i, w in enumerate(weights) if w})
        for start in range(0, length, 64):
            pairs = zip(dealt(root, start), dealt(root, min(start + 64, length)), strict=True)
            holders = [i for i, (before, after) in enumerate(pairs) for _ in range(before, after)]
            base, turn = divmod(key_of(MIX, seed, earlier, epoch, len(out)) >> 52, 64)
            tickets = [(ticket + turn) % 64 for ticket in permutation(64, base)]
            out += [waiting[holders[ticket]].pop(0) for ticket in tickets if ticket < len(holders)]
        weights = [w if waiting[i] and stop == "all" else 0 for i, w in enumerate(weights)]
    return out


def interleaved(sources, cycle_length, block_length):
    waiting, slots, out = [list(source) for source in sources], [None] * cycle_length, []
    while waiting or any(slot is not None for slot in slots):
        for i, slot in enumerate(slots):
            if slot is None and waiting:
                slot = waiting.pop(0)
            if slot is not None:
                out += slot[:block_length]
                slots[i] = slot[block_length:] if len(slot) >= block_length else None
    return out
