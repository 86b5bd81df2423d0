// A keyed permutation of [0, size). It is a stored format: docs/formats.md defines it, and
// _kernels/hashing.py must give the same numbers.
#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <stdexcept>

#include "bindings.hpp"
#include "dispatch.hpp"
#include "gil.hpp"

namespace {

constexpr int kRounds = 8;
constexpr size_t kTile = 256, kLargestSorted = 256;
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15ull;

constexpr uint64_t mix(uint64_t value) {
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9ull;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBull;
    return value ^ (value >> 31);
}

ALWAYS_INLINE uint32_t scramble(uint32_t half, uint32_t key) {
    uint32_t value = (half ^ key) * 0x7FEB352Du;
    return (value ^ (value >> 15)) * 0x846CA68Bu;
}

struct Network {
    uint64_t size;
    int low_bits = 0;
    uint32_t low_mask, high_count, keys[kRounds];

    Network(uint64_t size, uint64_t key) : size(size) {
        int bits = 0;
        while ((size - 1) >> bits) ++bits;
        low_bits = (bits + 1) / 2;
        low_mask = uint32_t((uint64_t(1) << low_bits) - 1);
        high_count = uint32_t(((size - 1) >> low_bits) + 1);
        for (int round = 0; round < kRounds; ++round)
            keys[round] = uint32_t(mix(key + kGolden * uint64_t(round + 1)) >> 32);
    }

    ALWAYS_INLINE uint32_t next_high(uint32_t high, uint32_t low, int round) const {
        high += uint32_t((uint64_t(scramble(low, keys[round])) * high_count) >> 32);
        return std::min(high, high - high_count);
    }

    ALWAYS_INLINE uint32_t next_low(uint32_t high, uint32_t low, int round) const {
        return (low + (scramble(high, keys[round]) >> (32 - low_bits))) & low_mask;
    }

    // Its top bit is set for a value outside. Unlike a comparison, this is vectorised anywhere.
    ALWAYS_INLINE uint64_t outside(uint64_t value) const { return value | (size - 1 - value); }

    // The network permutes a slightly larger grid; applying it again walks back into range.
    uint64_t walk_into_range(uint64_t value) const {
        while (value >= size) {
            uint32_t high = uint32_t(value >> low_bits), low = uint32_t(value) & low_mask;
            for (int round = 0; round < kRounds; round += 2) {
                high = next_high(high, low, round);
                low = next_low(high, low, round + 1);
            }
            value = (uint64_t(high) << low_bits) | low;
        }
        return value;
    }
};

// Rounds are the outer loop so that the compiler vectorises across positions.
ALWAYS_INLINE bool permute_tile(const Network net, const int64_t* in, int64_t* out, size_t count) {
    uint32_t high[kTile], low[kTile];
    uint64_t outside = 0;
    for (size_t i = 0; i < count; ++i) {
        uint64_t position = uint64_t(in[i]);
        outside |= net.outside(position);
        high[i] = uint32_t(position >> net.low_bits);
        low[i] = uint32_t(position) & net.low_mask;
    }
    if (outside >> 63) return false;
    for (int round = 0; round < kRounds; round += 2) {
        for (size_t i = 0; i < count; ++i) high[i] = net.next_high(high[i], low[i], round);
        for (size_t i = 0; i < count; ++i) low[i] = net.next_low(high[i], low[i], round + 1);
    }
    for (size_t i = 0; i < count; ++i) {
        const uint64_t value = (uint64_t(high[i]) << net.low_bits) | low[i];
        outside |= net.outside(value);
        out[i] = int64_t(value);
    }
    if (outside >> 63)
        for (size_t i = 0; i < count; ++i) out[i] = int64_t(net.walk_into_range(uint64_t(out[i])));
    return true;
}

#ifdef FEEDLINE_X86
TARGET_AVX2 bool tile_avx2(const Network& net, const int64_t* in, int64_t* out, size_t count) {
    return permute_tile(net, in, out, count);
}
#endif

bool permute_tile_best(const Network& net, const int64_t* in, int64_t* out, size_t count) {
#ifdef FEEDLINE_X86
    if (__builtin_cpu_supports("avx2")) return tile_avx2(net, in, out, count);
#endif
    return permute_tile(net, in, out, count);
}

// The half of each row's hash that no key changes.
constexpr auto kHashedRows = [] {
    std::array<uint64_t, kLargestSorted> hashes{};
    for (size_t row = 0; row < kLargestSorted; ++row) hashes[row] = mix(row + kGolden);
    return hashes;
}();

// A small size sorts its rows by their hashes. Those are evenly spread, so after a counting sort
// on their top byte, an insertion sort has next to nothing to move.
bool permute_small(size_t size, uint64_t key, const int64_t* in, int64_t* out, size_t count) {
    uint64_t hashes[kLargestSorted];
    uint16_t starts[257] = {};
    uint8_t order[kLargestSorted];
    for (size_t row = 0; row < size; ++row) {
        hashes[row] = mix(key ^ kHashedRows[row]);
        ++starts[(hashes[row] >> 56) + 1];
    }
    std::partial_sum(starts, starts + 256, starts);
    for (size_t row = 0; row < size; ++row) order[starts[hashes[row] >> 56]++] = uint8_t(row);
    for (size_t i = 1; i < size; ++i)
        for (size_t at = i; at && hashes[order[at - 1]] > hashes[order[at]]; --at)
            std::swap(order[at - 1], order[at]);
    for (size_t i = 0; i < count; ++i) {
        if (uint64_t(in[i]) >= size) return false;
        out[i] = order[in[i]];
    }
    return true;
}

void permute(Vector<const int64_t> positions, int64_t size, Vector<const uint64_t> keys,
             Vector<int64_t> out) {
    const size_t count = positions.size();
    const bool one_key = keys.size() == 1;
    if (size < 0) throw std::invalid_argument("the size is negative");
    if (out.size() != count || (!one_key && keys.size() != count))
        throw std::invalid_argument("positions, keys and out differ in length");

    ReleaseGilIf released(count >= 4096);
    for (size_t start = 0, stop; start < count; start = stop) {
        const uint64_t key = keys.data()[one_key ? 0 : start];
        const size_t limit = std::min(count, start + kTile);
        stop = one_key ? limit : start + 1;
        while (stop < limit && keys.data()[stop] == key) ++stop;
        const int64_t* from = positions.data() + start;
        int64_t* to = out.data() + start;
        const bool is_inside =
            size_t(size) <= kLargestSorted
                ? permute_small(size_t(size), key, from, to, stop - start)
                : permute_tile_best(Network(uint64_t(size), key), from, to, stop - start);
        if (!is_inside) throw std::out_of_range("a position lies outside the permutation");
    }
}

}  // namespace

void bind_permute(nb::module_& module) {
    module.def("permute", &permute, nb::arg("positions"), nb::arg("size"), nb::arg("keys"),
               nb::arg("out").noconvert());
}
