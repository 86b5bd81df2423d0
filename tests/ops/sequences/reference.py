"""The orders of docs/formats.md, written again in plain Python with none of Feedline's code."""

from itertools import combinations


def padded(rows, width=None, value=0):
    width = max(map(len, rows)) if width is None else width
    return [row + [value] * (width - len(row)) for row in rows]


def bucketed(lengths, boundaries, sizes, max_wait=100_000, drop=False):
    """Each batch as its bucket and the positions of its rows."""
    waiting, out = [[] for _ in sizes], []

    def leave(bucket):
        if len(waiting[bucket]) == sizes[bucket] or not drop:
            out.append((bucket, waiting[bucket]))
        waiting[bucket] = []

    for position, length in enumerate(lengths):
        waiting[sum(length >= boundary for boundary in boundaries)].append(position)
        for bucket, rows in enumerate(waiting):
            if len(rows) == sizes[bucket] or (rows and position - rows[0] + 1 == max_wait):
                leave(bucket)
    for bucket, rows in enumerate(waiting):
        if rows:
            leave(bucket)
    return out


def least_slots(lengths, count):
    """The fewest slots, padding included, that any `count` widths need."""
    *others, longest = sorted(set(lengths))
    return min(
        sum(min(width for width in (*some, longest) if width >= length) for length in lengths)
        for some in combinations(others, min(count - 1, len(others)))
    )


def packed_whole(examples, length, window):
    """Each pack as a list of its examples."""
    windows, room = [], 0
    for example in filter(len, examples):
        if len(example) > room:
            windows.append([])
            room = length * window
        windows[-1].append(example)
        room -= len(example)
    out = []
    for rows in windows:
        packs, rooms = [], []
        for i in sorted(range(len(rows)), key=lambda i: -len(rows[i])):
            fitting = [p for p in range(len(packs)) if rooms[p] >= len(rows[i])]
            if not fitting:
                fitting = [len(packs)]
                packs.append([])
                rooms.append(length)
            best = min(fitting, key=rooms.__getitem__)
            packs[best].append(i)
            rooms[best] -= len(rows[i])
        out += [[rows[i] for i in sorted(pack)] for pack in sorted(packs, key=min)]
    return out


def packed_cut(examples, length, drop=False):
    out, room = [], 0
    for example in examples:
        while example:
            if not room:
                out.append([])
                room = length
            piece, example = example[:room], example[room:]
            out[-1].append(piece)
            room -= len(piece)
    return out[:-1] if drop and room else out


def as_pack(segments, length, value=0):
    columns = {
        "tokens": [token for segment in segments for token in segment],
        "segment_ids": [n for n, segment in enumerate(segments, 1) for _ in segment],
        "positions": [i for segment in segments for i in range(len(segment))],
    }
    return {k: padded([v], length, value if k == "tokens" else 0)[0] for k, v in columns.items()}
