// Recognises the commonest entry by far, one number under a known name, with a few comparisons.
#pragma once

#include <string>

#include "wire.hpp"

namespace tfrecord {

class Shortcut {
public:
    Shortcut() = default;

    // All that precedes the number is known but for four lengths, which grow with its size.
    Shortcut(const std::string& name, Kind kind) {
        if ((kind != kFloat && kind != kInt) || name.size() > kLongestName) return;
        const uint8_t size = uint8_t(name.size()), tag = uint8_t(tag_of(kind, kDelimited));
        std::vector<uint8_t> fixed{0x0A, uint8_t(size + 8), 0x0A, size};
        for (char letter : name) fixed.push_back(uint8_t(letter));
        for (uint8_t byte : std::initializer_list<uint8_t>{0x12, 4, tag, 2, 0x0A, 0})
            fixed.push_back(byte);
        prefix_ = fixed.size();
        std::vector<uint8_t> growth(prefix_);
        growth[1] = growth[prefix_ - 5] = growth[prefix_ - 3] = growth[prefix_ - 1] = 1;
        for (size_t at = 0; at < prefix_ || count_ < kUnrolled; at += 8) {
            const size_t start = std::min(at, prefix_ - 8);
            words_[count_++] = {start, load<uint64_t>(&fixed[start]),
                                load<uint64_t>(&growth[start])};
        }
        is_float = kind == kFloat;
        if (is_float)
            for (Word& word : words_) word.fixed += 4 * word.growth;
    }

    // If `map` starts with such an entry, gives its size and sets `value`. Otherwise 0.
    size_t read(Span map, uint64_t& value) const {
        if (is_float) {
            if (map.size() < prefix_ + 4 || compare(map.at, 0)) return 0;
            value = load<uint32_t>(map.at + prefix_);
            return prefix_ + 4;
        }
        if (map.size() <= prefix_) return 0;
        const size_t size = size_t(map.at[1]) + 2, run = size - prefix_;
        if (run - 1 > 7 || size > map.size()) return 0;
        uint64_t differs = compare(map.at, run);
        value = load<uint64_t>(map.at + size - 8) >> (64 - 8 * run);
        // Each byte of one varint but the last has its top bit set.
        constexpr uint64_t kTops = 0x8080808080808080;
        differs |= (value & kTops) ^ (kTops >> 8 >> (64 - 8 * run));
        value = (value & 0x007F007F007F007F) | (value & 0x7F007F007F007F00) >> 1;
        value = (value & 0x00003FFF00003FFF) | (value & 0x3FFF00003FFF0000) >> 2;
        value = (value & 0x000000000FFFFFFF) | (value & 0x0FFFFFFF00000000) >> 4;
        return differs ? 0 : size;
    }

    bool is_float = false;

private:
    static constexpr size_t kLongestName = 54, kUnrolled = 3;

    struct Word {
        size_t start;
        uint64_t fixed, growth;

        uint64_t compare(const uint8_t* entry, size_t run) const {
            return load<uint64_t>(entry + start) ^ (fixed + run * growth);
        }
    };

    uint64_t compare(const uint8_t* entry, size_t run) const {
        uint64_t differs = 0;
        for (size_t i = 0; i < kUnrolled; ++i) differs |= words_[i].compare(entry, run);
        for (size_t i = kUnrolled; i < count_; ++i) differs |= words_[i].compare(entry, run);
        return differs;
    }

    size_t prefix_ = SIZE_MAX, count_ = 0;
    Word words_[(kLongestName + 10) / 8] = {};
};

}  // namespace tfrecord
