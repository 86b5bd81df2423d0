// What can be learnt about spans of text without the GIL, so that making their strings is quick.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace text {

constexpr size_t kSpansAhead = 16;

struct Span {
    // An earlier span with the same bytes, if one was at hand, and otherwise this one. Columns
    // often repeat a few strings, and sharing one object is much quicker than making another.
    size_t same_as;
    bool is_short_ascii;
};

inline void prefetch([[maybe_unused]] const uint8_t* at) {
#ifdef __GNUC__
    __builtin_prefetch(at);
#endif
}

inline std::vector<Span> surveyed(const uint8_t* data, const int64_t* starts, const int64_t* stops,
                                  size_t count) {
    constexpr size_t kBits = 11, kShort = 64;
    constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
    struct Recent {
        uint64_t hash;
        size_t span;
    };
    std::vector<Span> spans(count);
    std::vector<Recent> recent(size_t(1) << kBits);
    for (size_t i = 0; i < count; ++i) {
        if (i + kSpansAhead < count) prefetch(data + starts[i + kSpansAhead]);
        const uint8_t* const at = data + starts[i];
        const size_t size = stops[i] - starts[i], seen = size < kShort ? size : kShort;
        uint64_t hash = size, bits = 0;
        const auto add = [&](uint64_t word) {
            hash = (hash ^ hash >> 32 ^ word) * kOdd;
            bits |= word;
        };
        const auto word_at = [&](size_t place) {
            uint64_t word;
            return std::memcpy(&word, at + place, 8), word;
        };
        for (size_t place = 0; place + 8 < seen; place += 8) add(word_at(place));
        if (seen >= 8) add(word_at(seen - 8));
        else for (size_t place = 0; place < seen; ++place) add(at[place]);
        Recent& other = recent[hash >> (64 - kBits)];
        const bool is_same = other.hash == hash &&
                             size_t(stops[other.span] - starts[other.span]) == size &&
                             (!size || std::memcmp(at, data + starts[other.span], size) == 0);
        if (!is_same) other = {hash, i};
        spans[i] = {other.span, size == seen && !(bits & 0x8080808080808080)};
    }
    return spans;
}

}  // namespace text
