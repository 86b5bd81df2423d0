// Numbers the names of features. Records mostly repeat one order, so each name predicts the next.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "bytes.hpp"

namespace tfrecord {

class Names {
public:
    struct Name {
        Span text;  // Borrowed: it must outlive this table.
        bool is_list;
        size_t next;
    };

    // A new name gets the next number.
    size_t number_of(Span text, bool is_list) {
        if (last < all.size()) {
            const size_t guess = all[last].next;
            if (all[guess].is_list == is_list && same(all[guess].text, text)) return last = guess;
        }
        return look_up(text, is_list);
    }

    std::vector<Name> all;
    size_t last = SIZE_MAX;  // The number of the name that came last.

private:
    // Two loads that overlap cover a short name, which is much quicker than calling memcmp.
    template <typename Word>
    static bool same_ends(Span a, Span b) {
        return load<Word>(a.at) == load<Word>(b.at) &&
               load<Word>(a.end - sizeof(Word)) == load<Word>(b.end - sizeof(Word));
    }

    static bool same(Span a, Span b) {
        const size_t size = a.size();
        if (size != b.size()) return false;
        if (size >= 8) return size > 16 ? !std::memcmp(a.at, b.at, size) : same_ends<uint64_t>(a, b);
        if (size >= 4) return same_ends<uint32_t>(a, b);
        return size >= 2 ? same_ends<uint16_t>(a, b) : size == 0 || *a.at == *b.at;
    }

    size_t look_up(Span text, bool is_list) {
        const std::string_view key(reinterpret_cast<const char*>(text.at), text.size());
        const auto [place, added] = numbers_[is_list].try_emplace(key, all.size());
        if (added) all.push_back({text, is_list, 0});
        if (last < all.size()) all[last].next = place->second;
        return last = place->second;
    }

    std::unordered_map<std::string_view, size_t> numbers_[2];
};

}  // namespace tfrecord
