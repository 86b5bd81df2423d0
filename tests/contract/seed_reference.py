"""The orders of docs/formats.md, written again in plain Python with none of Feedline's code."""

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
SHUFFLE, DRAWS, SPLIT, BUFFER, CHUNKS = 1, 2, 3, 4, 7


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def key_of(first, *parts):
    for part in parts:
        first = mix(first ^ mix(part + GOLDEN & MASK))
    return first


def permuted(position, size, key):
    if size <= 256:
        return permutation(size, key)[position]
    bits = ((size - 1).bit_length() + 1) // 2
    highs = -(-size // 2**bits)

    def scramble(half, number):
        x = (half ^ mix(key + number * GOLDEN & MASK) >> 32) * 0x7FEB352D % 2**32
        return (x ^ x >> 15) * 0x846CA68B % 2**32

    while True:
        high, low = divmod(position, 2**bits)
        for number in (1, 3, 5, 7):
            high = (high + (scramble(low, number) * highs >> 32)) % highs
            low = (low + (scramble(high, number + 1) >> 32 - bits)) % 2**bits
        position = high * 2**bits + low
        if position < size:
            return position


def permutation(size, key):
    if size <= 256:
        return sorted(range(size), key=lambda row: key_of(key, row))
    return [permuted(position, size, key) for position in range(size)]


def shuffled(items, seed, earlier, epoch):
    key = key_of(SHUFFLE, seed, earlier, len(items), epoch)
    return [items[row] for row in permutation(len(items), key)]


def buffered(items, size, seed, earlier, epoch, pass_id):
    key = key_of(BUFFER, seed, earlier, epoch, pass_id)
    waiting, held, out, number = list(items), [], [], 0
    while waiting or held:
        room = size - len(held)
        held, waiting = held + waiting[:room], waiting[room:]
        held = [held[row] for row in permutation(len(held), key_of(key, number))]
        leaving = -(-size // 4) if len(held) == size else len(held)
        out, held, number = out + held[:leaving], held[leaving:], number + 1
    return out


def split_ranks(count, seed):
    return permutation(count, key_of(SPLIT, seed, count))


def slot_turns(rows, sizes, buffer_bytes):
    """Each slot's turn, for chunks of so many rows and bytes."""
    mean = max(1, sum(n * size for n, size in zip(rows, sizes, strict=True)) // sum(rows))
    most = min(6 * buffer_bytes // mean, 6 * len(rows)) // 5
    count = max(n for k in range(40) for n in (2**k, 3 * 2**k) if n <= max(most, 1))
    return sorted(range(min(count, sum(rows))), key=lambda turn: f"{turn:064b}"[::-1])


def shuffled_by_chunks(rows, sizes, buffer_bytes, seed, epoch, earlier=0):
    """The row at each position."""
    total, turns = sum(rows), slot_turns(rows, sizes, buffer_bytes)
    key, count = key_of(CHUNKS, seed, earlier, total, epoch), len(turns)
    firsts = [sum(rows[:chunk]) for chunk in range(len(rows))]
    strata, width = permutation(count, key_of(key, 1)), -(-total // count)
    chunks = permutation(len(rows), key_of(key, 2))
    chunks.sort(key=lambda chunk: strata[(firsts[chunk] - key_of(key, 0)) % total // width])
    line, borders = [], [0]
    for chunk in chunks:
        first = firsts[chunk]
        line += [first + row for row in permutation(rows[chunk], key_of(key, 3, first))]
        borders.append(len(line))
    stretches, stop = [], 0
    for turn in turns:
        start, stop = stop, stop + len(range(turn, total, count))
        stretches.append((start, stop, stop - max(b for b in borders if b <= stop)))
    out, meetings = [None] * total, 0
    for slot, (start, stop, ending) in enumerate(stretches):
        inner = [border for border in borders if start <= border <= stop] or [start]
        if len(inner) > 1 and ending < stretches[slot - 1][2]:
            meetings += 1
            inner = inner[:-1] if meetings % 2 else inner
        first, last = inner[0], inner[-1]
        out[turns[slot] :: count] = line[first:last] + line[start:first] + line[last:stop]
    return out
