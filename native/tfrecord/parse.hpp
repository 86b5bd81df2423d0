// Parses records straight into columns.
#pragma once

#include "framing.hpp"
#include "names.hpp"
#include "shortcut.hpp"

namespace tfrecord {

constexpr int64_t kAny = -1;

struct Field {
    std::string name;
    bool is_list;
    Kind kind;         // Unset: the name is expected, and its values are not wanted.
    int64_t count;     // Of values in a feature, or kAny.
    int64_t multiple;  // With kAny, the count is a multiple of this.
    int64_t steps;     // Of a feature list, or kAny.
    bool optional;     // Whether a feature may be empty, whatever `count` says.
};

// A record that was left out. `found` is a kind or a count; an unexpected name is `size` bytes
// of the buffer from `found` on.
struct Failure {
    int64_t record;
    Verdict verdict;
    int64_t field = -1, found = 0, size = 0;
};

// The record that is being read.
struct Place {
    const uint8_t* first = nullptr;
    int64_t start = 0;

    int64_t position_of(Span value) const { return start + (value.at - first); }
};

class Column {
public:
    Column(const Field& field, const Place& place, const Spans& records)
        : field(field),
          varies(field.count == kAny || field.optional),
          required(field.kind != kUnset && (field.is_list ? field.steps > 0 : !allows(0))),
          place_(place) {
        if (!field.is_list && !varies && field.count == 1) shortcut = {field.name, field.kind};
        if (varies) offsets.push(0);
        if (field.is_list) step_offsets.push(0);
        // Only a guess, which the input bounds: a schema may claim any count.
        const size_t each = size_t(std::clamp<int64_t>(field.count, 1, 1 << 16));
        const size_t guess = std::min(records.count * each, records.bytes);
        if (field.kind == kFloat) floats.room_for(guess);
        else if (field.kind != kUnset) words.room_for(guess * (field.kind == kBytes ? 2 : 1));
    }

    const Field& field;
    const bool varies, required;
    Shortcut shortcut;

    Growing<uint32_t> floats;
    Growing<int64_t> words;         // Integers, or the start and the size of each string.
    Growing<int64_t> offsets;       // Of each feature among the values, if their number varies.
    Growing<int64_t> step_offsets;  // Of each record among the features, in a feature list.

    int64_t seen_in = -1;
    Verdict verdict = Verdict::kFine;
    int64_t found = 0;

    // Keeps the first `rows` records and drops what follows them.
    void keep(size_t rows) {
        features_ = field.is_list ? size_t(step_offsets.data()[rows]) : rows;
        if (varies) offsets.size = features_ + 1;
        start_ = varies ? size_t(offsets.data()[features_]) : features_ * size_t(field.count);
        restart(kUnset);
        verdict = Verdict::kFine;
    }

    // After a record's entry, or in place of one.
    void check_steps(size_t rows) {
        const int64_t steps = int64_t(features_) - step_offsets.data()[rows];
        if (field.steps != kAny && steps != field.steps) object(Verdict::kWrongSteps, steps);
    }

    void end_record(int64_t record, size_t rows) {
        if (seen_in != record) {
            keep(rows);
            if (!field.is_list) done(kUnset);
        }
        if (field.is_list) step_offsets.push(int64_t(features_));
    }

    void restart(Kind kind) {
        if (field.kind == kFloat) floats.size = start_;
        else words.size = start_ * (field.kind == kBytes ? 2 : 1);
        wanted_ = kind == field.kind;
        count_ = 0;
    }

    void add_bytes(Span value) {
        ++count_;
        if (!wanted_) return;
        words.push(place_.position_of(value));
        words.push(int64_t(value.size()));
    }

    void add_floats(Span run) {
        const size_t count = run.size() / 4;
        count_ += int64_t(count);
        if (!wanted_) return;
        uint32_t* out = floats.room_for(count);
        for (size_t i = 0; i < count; ++i) out[i] = load<uint32_t>(run.at + 4 * i);
        floats.size += count;
    }

    void add_int(uint64_t value) {
        ++count_;
        if (wanted_) words.push(int64_t(value));
    }

    // An empty list of another kind holds nothing that could be misread.
    void done(Kind kind) {
        if (kind != field.kind && count_) object(Verdict::kWrongKind, kind);
        else if (!allows(count_)) object(Verdict::kWrongCount, count_);
        if (wanted_) start_ += size_t(count_);
        if (varies) offsets.push(int64_t(start_));
        ++features_;
        count_ = 0;
    }

private:
    bool allows(int64_t count) const {
        if (field.count == kAny) return field.multiple == 1 || count % field.multiple == 0;
        return count == field.count || (count == 0 && field.optional);
    }

    void object(Verdict why, int64_t what) {
        if (verdict != Verdict::kFine) return;
        verdict = why;
        found = what;
    }

    const Place& place_;
    size_t features_ = 0, start_ = 0;  // Features so far, and values before the current one.
    int64_t count_ = 0;
    bool wanted_ = false;
};

class Parser {
public:
    // With `closed`, a name that is not among the fields fails its record.
    Parser(const std::vector<Field>& fields, const Spans& records, bool verify, bool closed)
        : closed_(closed), with_lists_(closed) {
        columns.reserve(fields.size());
        for (const Field& field : fields) add(field, records);
        for (size_t i = 0; i < records.count; ++i) {
            records.prefetch_after(i);
            place_ = {records[i].at, records.start(i)};
            Failure failure{int64_t(i), Verdict::kFine};
            try {
                if (verify && !intact(records[i])) failure.verdict = Verdict::kBadChecksum;
                else read(records[i], failure);
            } catch (const Unreadable& error) {
                failure = {int64_t(i), error.verdict};
            }
            if (failure.verdict == Verdict::kFine) {
                for (Column* column : uneven_) column->end_record(int64_t(i), rows_);
                ++rows_;
            } else {
                failures.push_back(failure);
                for (Column& column : columns) column.keep(column.field.kind ? rows_ : 0);
            }
        }
    }

    Parser(const Parser&) = delete;

    std::vector<Column> columns;
    std::vector<Failure> failures;

private:
    void add(const Field& field, const Spans& records) {
        const auto* text = reinterpret_cast<const uint8_t*>(field.name.data());
        if (names_.number_of({text, text + field.name.size()}, field.is_list) != columns.size())
            throw std::invalid_argument("a field is named twice");
        if (field.count < kAny || field.steps < kAny || field.multiple < 1)
            throw std::invalid_argument("a field has an impossible size");
        Column& column = columns.emplace_back(field, place_, records);
        if (field.kind == kUnset) return;
        with_lists_ |= field.is_list;
        required_ += column.required;
        if (column.varies || field.is_list) uneven_.push_back(&column);
    }

    // Takes entries for as long as each is the single number that the one before predicts.
    Span read_scalars(Span map, int64_t record, size_t& required) {
        const Names::Name* const names = names_.all.data();
        Column* const first = columns.data();
        const size_t known = columns.size();
        size_t last = names_.last, taken = 0;
        for (size_t which; known && (which = names[last].next) < known; last = which, ++taken) {
            Column& column = first[which];
            uint64_t value;
            const size_t size = column.shortcut.read(map, value);
            if (size == 0 || column.seen_in == record) break;
            column.seen_in = record;
            if (column.shortcut.is_float) column.floats.push(uint32_t(value));
            else column.words.push(int64_t(value));
            map.at += size;
        }
        names_.last = last;
        required += taken;
        return map;
    }

    FEEDLINE_FLATTEN void read(Span record, Failure& failure) {
        const int64_t number = failure.record;
        const size_t known = columns.size();
        size_t required = 0;
        bool doubtful = false;
        const auto hurry = [&](Span map) { return read_scalars(map, number, required); };
        for_each_entry(record, with_lists_, hurry, [&](bool is_list, const Entry& entry) {
            const size_t which = names_.number_of(entry.name, is_list);
            if (which >= known) {
                if (closed_ && failure.verdict == Verdict::kFine)
                    failure = {number, Verdict::kUnexpected, -1, place_.position_of(entry.name),
                               int64_t(entry.name.size())};
                return;
            }
            Column& column = columns[which];
            required += column.required && column.seen_in != number;
            column.seen_in = number;
            if (column.field.kind == kUnset) return;
            column.keep(rows_);  // Of two entries with one name, the last counts.
            read_entry(entry, is_list, column);
            if (is_list) column.check_steps(rows_);
            doubtful |= column.verdict != Verdict::kFine;
        });
        if (!doubtful && required == required_) return;
        for (size_t i = 0; i < known && failure.verdict == Verdict::kFine; ++i) {
            const Column& column = columns[i];
            if (column.seen_in == number && column.verdict != Verdict::kFine)
                failure = {number, column.verdict, int64_t(i), column.found};
            else if (column.seen_in != number && column.required)
                failure = {number, Verdict::kMissing, int64_t(i)};
        }
    }

    Place place_;
    const bool closed_;
    bool with_lists_;
    Names names_;
    std::vector<Column*> uneven_;
    size_t rows_ = 0, required_ = 0;
};

}  // namespace tfrecord
