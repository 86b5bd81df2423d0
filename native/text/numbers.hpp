// Reads lines that hold nothing but numbers, gaps and plain text. At anything else it gives up,
// without a reason: the general parser then reads the text, and names what is wrong.
#pragma once

#include <string_view>
#include <vector>

#include "decimal.hpp"

namespace text {

enum Kind : uint8_t { kFloat32, kFloat64, kInt64, kText, kUnwanted };

struct Spelling {
    uint8_t delimiter;  // A space stands for any run of spaces and tabs.
    uint8_t decimal_mark;
    std::vector<std::string> gaps;
    uint8_t quote = 0;  // 0 if there is none.
    std::string header = "";  // It gives up at a line that starts so, unless this is empty.
};

// Cell i is the text from bounds[i] to bounds[i + 1].
struct TextColumn {
    std::string text;
    std::vector<int32_t> bounds{0};
};

// A matrix for each kind of number, which takes the columns of that kind in their order.
struct Matrices {
    float* singles;
    double* doubles;
    int64_t* integers;
    TextColumn* texts = nullptr;  // One for each column of text.
};

class NumberReader {
public:
    // Each matrix must have room for `rows` rows. True if the text was just so many.
    static bool read(const uint8_t* at, const uint8_t* end, const Spelling& spelling,
                     const std::vector<Kind>& kinds, size_t rows, Matrices out) {
        // Every loop stops at a line end, so none can pass this one.
        if (at == end || end[-1] != '\n' || kinds.empty()) return false;
        const uint8_t mark = spelling.decimal_mark, delimiter = spelling.delimiter;
        if ((mark != '.' && mark != ',') || mark == delimiter || delimiter == '\n') return false;
        NumberReader reader(spelling, rows * kinds.size());
        const std::string& header = spelling.header;
        for (; rows && at && at != end; --rows) {
            const std::string_view rest(reinterpret_cast<const char*>(at), size_t(end - at));
            if (!header.empty() && rest.substr(0, header.size()) == header) return false;
            at = reader.row(at, kinds, out);
        }
        return rows == 0 && at == end;
    }

private:
    // Where many numbers need the C library, the general parser is the quicker.
    NumberReader(const Spelling& spelling, size_t cells)
        : gaps_(spelling.gaps),
          delimiter_(spelling.delimiter),
          decimal_mark_(spelling.decimal_mark),
          quote_(spelling.quote),
          slow_cells_left_(64 + cells / 8) {}

    // This and the next three return where they end, or null.
    const uint8_t* row(const uint8_t* at, const std::vector<Kind>& kinds, Matrices& out) {
        row_start_ = at;
        const uint8_t* const start = at = after_blanks(at);
        TextColumn* texts = out.texts;
        for (const Kind *kind = kinds.data(), *last = &kinds.back();; ++kind) {
            // A line that starts with a gap may be an empty row or a comment.
            if (*kind == kFloat32) at = real(at, at != start, *out.singles++);
            else if (*kind == kFloat64) at = real(at, at != start, *out.doubles++);
            else if (*kind == kInt64) at = integer(at, *out.integers++);
            else at = words(at, at == start, *kind == kText ? texts++ : nullptr);
            if (!at) return nullptr;
            if (kind == last) break;
            if (*at != delimiter_) {
                const uint8_t* const next = after_blanks(at);
                if (delimiter_ == ' ' ? next == at : *next != delimiter_) return nullptr;
                at = next - (delimiter_ == ' ');
            }
            at = after_blanks(at + 1);
        }
        at = after_blanks(at);
        at += *at == '\r';
        return *at == '\n' ? at + 1 : nullptr;
    }

    template <typename T>
    const uint8_t* real(const uint8_t* at, bool may_be_gap, T& value) {
        Decimal number;
        const uint8_t* const end = scan(at, decimal_mark_, number);
        if (!end) {
            value = std::numeric_limits<T>::quiet_NaN();
            return may_be_gap ? gap(at) : nullptr;
        }
        T size;
        if (!by_one_operation(number, size) && !by_long_division(number, size)) {
            if (slow_cells_left_-- == 0 || !by_the_c_library(number, value)) return nullptr;
            size = value;
        }
        // Signs are often random, and a branch on them would cost more than all the rest.
        value = size * T(1 - 2 * int(number.is_negative));
        return end;
    }

    const uint8_t* integer(const uint8_t* at, int64_t& value) const {
        Decimal number;
        const uint8_t* const end = scan(at, decimal_mark_, number);
        if (!end || !number.is_integer || number.count >= kMostDigits) return nullptr;
        value = int64_t(number.digits) * (1 - 2 * int(number.is_negative));
        return end;
    }

    const uint8_t* words(const uint8_t* at, bool is_first, TextColumn* column) const {
        const bool is_quoted = quote_ && *at == quote_;
        const uint8_t* const start = at += is_quoted;
        const uint8_t stop = is_quoted ? quote_ : delimiter_;
        for (const uint8_t* part = at;; part = at += 2) {
            while (*at >= ' ' && *at != stop && *at != quote_) ++at;
            const bool is_doubled = is_quoted && *at == quote_ && at[1] == quote_;
            if (column) column->text.append(reinterpret_cast<const char*>(part),
                                            at + is_doubled - part);
            if (!is_doubled) break;
        }
        if (column) column->bounds.push_back(int32_t(column->text.size()));
        if (is_first && (at == start || *start == '#')) return nullptr;
        if (is_quoted && *at++ != quote_) return nullptr;
        // Blanks around a cell may hide that its row is the header again.
        const bool is_padded = is_blank(*at) || is_blank(at[-1]) ||
                               (start - is_quoted != row_start_ && is_blank(start[-1 - is_quoted]));
        return is_padded || delimiter_ == ' ' ? nullptr : at;
    }

    const uint8_t* gap(const uint8_t* at) const {
        const uint8_t* end = at;
        while (*end > ' ' && *end != delimiter_) ++end;
        if (end == at && delimiter_ == ' ') return nullptr;
        const std::string_view cell(reinterpret_cast<const char*>(at), size_t(end - at));
        return std::find(gaps_.begin(), gaps_.end(), cell) != gaps_.end() ? end : nullptr;
    }

    const uint8_t* after_blanks(const uint8_t* at) const {
        while (is_blank(*at)) ++at;
        return at;
    }

    bool is_blank(uint8_t byte) const {
        return byte <= ' ' && (byte == ' ' || (byte == '\t' && delimiter_ != '\t'));
    }

    const std::vector<std::string>& gaps_;
    const uint8_t* row_start_ = nullptr;
    const uint8_t delimiter_, decimal_mark_, quote_;
    size_t slow_cells_left_;
};

// Lines end in LF, or in a CR that no LF follows.
inline size_t count_lines(const uint8_t* at, size_t size) {
    size_t count = size && (at[size - 1] == '\n' || at[size - 1] == '\r');
    for (size_t start = 0; start + 1 < size; start += 240) {
        // A count of one byte lets the compiler compare many bytes at once.
        uint8_t some = 0;
        for (size_t i = start, stop = std::min(start + 240, size - 1); i < stop; ++i)
            some += (at[i] == '\n') | ((at[i] == '\r') & (at[i + 1] != '\n'));
        count += some;
    }
    return count;
}

}  // namespace text
