"""The orders of docs/formats.md, written again in plain Python with none of Feedline's code."""

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
SHUFFLE, DRAWS, SPLIT, BUFFER = 1, 2, 3, 4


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
