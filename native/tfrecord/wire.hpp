// Protobuf's wire format, as far as Example and SequenceExample need it. The twin parses with the
// protobuf library, so the limits here are that library's.
#pragma once

#include "bytes.hpp"

namespace tfrecord {

// The numbers are shared with the Python twin.
enum class Verdict : int {
    kFine = 0,
    kBadChecksum = 1,
    kMalformed = 2,
    kUnexpected = 4,
    kMissing = 5,
    kWrongKind = 6,
    kWrongCount = 7,
    kWrongSteps = 8,
    kTooManyNames = 9,
};

// A kind's number is its field's number in a Feature.
enum Kind : int { kUnset = 0, kBytes = 1, kFloat = 2, kInt = 3 };

enum WireType : uint32_t {
    kVarint = 0,
    kFixed64 = 1,
    kDelimited = 2,
    kGroup = 3,
    kGroupEnd = 4,
    kFixed32 = 5,
};

constexpr int kDeepest = 100;
constexpr int kShortVarint = 5, kLongVarint = 10;  // The most bytes of a tag or size, and a value.

constexpr uint32_t tag_of(uint32_t number, WireType type) { return number << 3 | type; }

// Thrown to give up on one record.
struct Unreadable {
    Verdict verdict;
};

[[noreturn]] inline void give_up(Verdict verdict = Verdict::kMalformed) {
    throw Unreadable{verdict};
}

// Each of these takes what it reads from the front of `rest`.

inline uint64_t read_varint(Span& rest, int most_bytes = kLongVarint) {
    uint64_t value = 0;
    for (int shift = 0; shift < 7 * most_bytes && !rest.empty(); shift += 7) {
        const uint8_t byte = *rest.at++;
        value |= uint64_t(byte & 0x7F) << shift;
        if (byte < 0x80) return value;
    }
    give_up();
}

inline Span read_bytes(Span& rest, uint64_t size) {
    if (size > rest.size()) give_up();
    rest.at += size;
    return {rest.at - size, rest.at};
}

inline Span read_delimited(Span& rest) {
    const uint64_t size = read_varint(rest, kShortVarint);
    return read_bytes(rest, size);
}

inline uint32_t read_tag(Span& rest) {
    const uint64_t tag = read_varint(rest, kShortVarint);
    if (tag < 8 || tag > UINT32_MAX) give_up();
    return uint32_t(tag);
}

inline void skip_value(Span& rest, uint32_t tag, int depth = 0) {
    switch (tag & 7) {
        case kVarint: read_varint(rest); return;
        case kFixed64: read_bytes(rest, 8); return;
        case kDelimited: read_delimited(rest); return;
        case kFixed32: read_bytes(rest, 4); return;
        case kGroup:
            if (depth == kDeepest) give_up();
            for (uint32_t inner; (inner = read_tag(rest)) != tag_of(tag >> 3, kGroupEnd);)
                skip_value(rest, inner, depth + 1);
            return;
        default: give_up();
    }
}

// Visits each delimited field numbered from `first` to `last`, and skips the others.
template <typename Visit>
inline void for_each_field(Span message, uint32_t first, uint32_t last, Visit&& visit) {
    while (!message.empty()) {
        const uint32_t tag = read_tag(message), number = tag >> 3;
        if ((tag & 7) == kDelimited && first <= number && number <= last)
            visit(number, read_delimited(message));
        else
            skip_value(message, tag);
    }
}

// A sink has `restart(kind)`, which forgets the feature's values so far, `add_bytes(span)`,
// `add_floats(span)` and `add_int(value)`.

// One delimited field of a list: a string, or packed numbers.
template <typename Sink>
inline void read_run(Kind kind, Span run, Sink& sink) {
    if (kind == kFloat) {
        if (run.size() % 4) give_up();
        sink.add_floats(run);
    } else if (kind == kInt) {
        while (!run.empty()) sink.add_int(read_varint(run));
    } else {
        sink.add_bytes(run);
    }
}

// Merges a Feature into one of kind `kind`: lists of one kind add up, and another kind wins.
template <typename Sink>
inline void read_feature(Span feature, Kind& kind, Sink& sink) {
    for_each_field(feature, kBytes, kInt, [&](uint32_t number, Span list) {
        if (Kind(number) != kind) sink.restart(kind = Kind(number));
        while (!list.empty()) {
            const uint32_t tag = read_tag(list);
            if (tag == tag_of(1, kDelimited)) read_run(kind, read_delimited(list), sink);
            else if (kind == kFloat && tag == tag_of(1, kFixed32))
                sink.add_floats(read_bytes(list, 4));
            else if (kind == kInt && tag == tag_of(1, kVarint)) sink.add_int(read_varint(list));
            else skip_value(list, tag, 1);  // The list is one level inside its Feature.
        }
    });
}

// One name of a map, with its value.
struct Entry {
    Span name;
    Span body;
    Kind plain = kUnset;  // If set, the value is a Feature of this kind whose one run is `body`.
};

// Nearly every writer spells a short entry in one way, which takes three comparisons to recognise.
inline bool read_plain_entry(Span& map, Entry& entry) {
    if (map.size() < 12) return false;
    const uint32_t head = load<uint32_t>(map.at);
    const size_t size = uint8_t(head >> 8), name_size = head >> 24;
    if ((head & 0x80FF80FF) != 0x000A000A || size + 2 > map.size() || size < name_size + 8)
        return false;
    const uint8_t* value = map.at + 4 + name_size;
    const uint64_t run = size - name_size - 8, found = load<uint64_t>(value - 2) >> 16;
    const uint32_t tag = uint8_t(found >> 16);
    if ((found & ~0xFF0000ull) != 0x000A02000412ull + run * 0x010001000100ull) return false;
    if (tag != tag_of(kFloat, kDelimited) && tag != tag_of(kInt, kDelimited) &&
        tag != tag_of(kBytes, kDelimited))
        return false;
    entry = {{map.at + 4, value}, {value + 6, value + 6 + run}, Kind(tag >> 3)};
    map.at = entry.body.end;
    return true;
}

// Visits each entry of the context (or an Example's features), then of the lists if asked.
// Before each entry of the context, `hurry(map)` may take any number of entries for itself.
template <typename Hurry, typename Visit>
inline void for_each_entry(Span record, bool with_lists, Hurry&& hurry, Visit&& visit) {
    const auto visit_map = [&](uint32_t part, Span map) {
        while (!map.empty()) {
            if (part == 1 && (map = hurry(map)).empty()) break;
            Entry entry;
            if (part == 2 || !read_plain_entry(map, entry)) {
                const uint32_t tag = read_tag(map);
                if (tag != tag_of(1, kDelimited)) {
                    skip_value(map, tag);
                    continue;
                }
                entry.body = read_delimited(map);
                entry.name = {map.at, map.at};
                for_each_field(entry.body, 1, 1, [&](uint32_t, Span name) { entry.name = name; });
            }
            visit(part == 2, entry);
        }
    };
    bool has_lists = false;
    for_each_field(record, 1, 2, [&](uint32_t part, Span map) {
        if (part == 1) visit_map(1, map);
        else has_lists = true;
    });
    if (has_lists && with_lists) for_each_field(record, 2, 2, visit_map);
}

// Gives the sink an entry's one Feature, or each of a feature list's, and calls `done(kind)` after.
template <typename Sink>
inline void read_entry(const Entry& entry, bool is_list, Sink& sink) {
    Kind kind = entry.plain;
    if (kind != kUnset) {
        sink.restart(kind);
        read_run(kind, entry.body, sink);
    } else if (!is_list) {
        for_each_field(entry.body, 2, 2, [&](uint32_t, Span part) {
            read_feature(part, kind, sink);
        });
    } else {
        return for_each_field(entry.body, 2, 2, [&](uint32_t, Span list) {
            for_each_field(list, 1, 1, [&](uint32_t, Span step) {
                read_feature(step, kind = kUnset, sink);
                sink.done(kind);
            });
        });
    }
    sink.done(kind);
}

}  // namespace tfrecord
