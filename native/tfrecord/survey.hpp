// Finds which features some records have, and of what kinds and sizes.
#pragma once

#include "parse.hpp"

namespace tfrecord {

struct Range {
    int64_t least = INT64_MAX, most = 0;

    void cover(const Range& other) {
        least = std::min(least, other.least);
        most = std::max(most, other.most);
    }
};

// One record's entry, of which the values are only counted.
struct Sighting {
    int64_t record = -1, steps = 0, count = 0;
    bool as_before = false;  // One number, like an earlier record's: nothing else here is set.
    Range counts;
    unsigned kinds = 0, kinds_with_values = 0;  // A bit for each kind.

    void restart(Kind) { count = 0; }
    void add_bytes(Span) { ++count; }
    void add_floats(Span run) { count += int64_t(run.size() / 4); }
    void add_int(uint64_t) { ++count; }

    void done(Kind kind) {
        counts.cover({count, count});
        kinds |= 1u << kind;
        if (count) kinds_with_values |= 1u << kind;
        ++steps;
        count = 0;
    }
};

struct Tally {
    int64_t records = 0;
    unsigned kinds = 0;
    int64_t first_with[4] = {-1, -1, -1, -1};  // The first record with values of each kind.
    Range counts, steps;
    Sighting latest;
    Shortcut shortcut;  // Once a record has had one number.
    bool has_shortcut = false;

    void add_latest(const Names::Name& name) {
        ++records;
        if (latest.as_before) return;
        if (!has_shortcut && !name.is_list && latest.counts.most == 1) {
            const Kind kind = latest.kinds == 1u << kFloat ? kFloat
                              : latest.kinds == 1u << kInt ? kInt
                                                           : kBytes;
            shortcut = {std::string(name.text.at, name.text.end), kind};
            has_shortcut = true;
        }
        kinds |= latest.kinds;
        counts.cover(latest.counts);
        steps.cover({latest.steps, latest.steps});
        for (int kind = kBytes; kind <= kInt; ++kind)
            if (latest.kinds_with_values >> kind & 1 && first_with[kind] < 0)
                first_with[kind] = latest.record;
    }
};

class Survey {
public:
    // A record that fails adds nothing. The survey ends at one with a name too many.
    Survey(const Spans& records, bool verify, size_t most_names) {
        for (size_t i = 0; i < records.count; ++i) {
            try {
                if (verify && !intact(records[i])) give_up(Verdict::kBadChecksum);
                read(records[i], int64_t(i), most_names);
            } catch (const Unreadable& error) {
                failures.push_back({int64_t(i), error.verdict});
                if (error.verdict == Verdict::kTooManyNames) return;
            }
        }
    }

    Names names;
    std::vector<Tally> tallies;  // One for each name.
    std::vector<Failure> failures;

private:
    // Takes entries for as long as each is the single number that the one before predicts.
    Span read_scalars(Span map, int64_t record) {
        if (tallies.empty()) return map;
        const Names::Name* const known = names.all.data();
        Tally* const first = tallies.data();
        size_t last = names.last;
        for (size_t which;; last = which) {
            Tally& tally = first[which = known[last].next];
            uint64_t value;
            const size_t size = tally.shortcut.read(map, value);
            if (size == 0 || tally.latest.record == record) break;
            tally.latest.record = record;
            tally.latest.as_before = true;
            seen_.push_back(which);
            map.at += size;
        }
        names.last = last;
        return map;
    }

    FEEDLINE_FLATTEN void read(Span record, int64_t number, size_t most_names) {
        seen_.clear();
        const auto hurry = [&](Span map) { return read_scalars(map, number); };
        for_each_entry(record, true, hurry, [&](bool is_list, const Entry& entry) {
            // Past the limit no more names are stored, but the rest may yet be malformed.
            const bool is_full = seen_.size() > most_names;
            const size_t which = is_full ? seen_.back() : names.number_of(entry.name, is_list);
            if (which == tallies.size()) tallies.emplace_back();
            Sighting& latest = tallies[which].latest;
            if (latest.record != number) seen_.push_back(which);
            latest = Sighting();
            latest.record = number;
            read_entry(entry, is_list, latest);
        });
        if (tallied_ < tallies.size()) {
            for (size_t which : seen_) tallied_ += tallies[which].records == 0;
            if (tallied_ > most_names) give_up(Verdict::kTooManyNames);
        }
        for (size_t which : seen_) tallies[which].add_latest(names.all[which]);
    }

    std::vector<size_t> seen_;
    size_t tallied_ = 0;  // How many names the records that did not fail have.
};

}  // namespace tfrecord
