// Reads JSON Lines into columns, if each key keeps to one type. At anything unusual it gives up,
// without a reason: the general parser then reads the text, and names what is wrong.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "decimal.hpp"

namespace text {

// The values at one place in the records, laid out much as Arrow has them.
struct JsonColumn {
    enum Kind { kNull, kBool, kInteger, kReal, kText, kList, kObject };

    Kind kind = kNull;
    std::string name;
    std::vector<uint8_t> valid;
    // For each row: a number's bits, or where its text or its list ends.
    std::vector<int64_t> values;
    std::string text;
    std::vector<JsonColumn> children;
    std::unordered_map<std::string, size_t> child_named;

    size_t size() const { return valid.size(); }

    void add(int64_t value) {
        valid.push_back(1);
        values.push_back(value);
    }

    // Adds nulls until it has so many rows.
    void pad(size_t rows) {
        const bool has_ends = (kind == kText || kind == kList) && !values.empty();
        valid.resize(rows);
        values.resize(rows, has_ends ? values.back() : 0);
    }

    bool becomes(Kind wanted) {
        if (kind == kNull) kind = wanted;
        return kind == wanted;
    }
};

class JsonReader {
public:
    JsonColumn records;
    std::vector<int64_t> lines, starts;  // Of each record, counted from the text's start.

    bool read(const uint8_t* const start, const uint8_t* const end) {
        // Every loop stops at a line end, so none can pass this one.
        if (start == end || end[-1] != '\n') return false;
        end_ = end;
        nulls_left_ = 4 * (end - start);
        int64_t line = 0;
        for (const uint8_t* at = start; at != end; ++at, ++line) {
            const int64_t offset = at - start;
            if (*(at = after_blanks(at)) == '\n') continue;
            if (*at != '{' || !(at = value(at, records, 0)) || *at != '\n') return false;
            lines.push_back(line);
            starts.push_back(offset);
        }
        return finish(records);
    }

private:
    static constexpr int kDeepest = 32;
    static constexpr int64_t kExact = int64_t(1) << 53;

    // This and those like it return where they end, or null. This one also passes blanks.
    const uint8_t* value(const uint8_t* at, JsonColumn& column, int depth) {
        if (is_digit(*at) || *at == '-') {
            at = number(at, column);
        } else if (*at == '"') {
            if (!column.becomes(JsonColumn::kText)) return nullptr;
            at = string(at + 1, column.text);
            column.add(column.text.size());
        } else if (*at == '{' || *at == '[') {
            if (depth == kDeepest) return nullptr;
            at = *at == '{' ? object(at + 1, column, depth + 1) : list(at + 1, column, depth + 1);
        } else if (starts_with(at, "null")) {
            column.pad(column.size() + 1);
            at += 4;
        } else {
            const bool truth = starts_with(at, "true");
            if (!(truth || starts_with(at, "false")) || !column.becomes(JsonColumn::kBool))
                return nullptr;
            column.add(truth);
            at += truth ? 4 : 5;
        }
        return at ? after_blanks(at) : nullptr;
    }

    const uint8_t* object(const uint8_t* at, JsonColumn& column, int depth) {
        if (!column.becomes(JsonColumn::kObject)) return nullptr;
        const size_t row = column.size();
        column.add(0);
        if (*(at = after_blanks(at)) == '}') return at + 1;
        for (size_t place = 0;; ++place) {
            if (*at != '"' || !(at = key(at + 1, column, place))) return nullptr;
            if (*(at = after_blanks(at)) != ':') return nullptr;
            JsonColumn& child = column.children[place];
            if (child.size() != row && !catch_up(child, row)) return nullptr;
            if (!(at = value(after_blanks(at + 1), child, depth))) return nullptr;
            if (*at != ',') return *at == '}' ? at + 1 : nullptr;
            at = after_blanks(at + 1);
        }
    }

    // Finds the key's child, which is nearly always the one after the last: at `place`.
    const uint8_t* key(const uint8_t* at, JsonColumn& column, size_t& place) {
        if (place < column.children.size()) {
            const std::string& name = column.children[place].name;
            if (starts_with(at, name) && at[name.size()] == '"') return at + name.size() + 1;
        }
        std::string name;
        if (!(at = string(at, name))) return nullptr;
        const auto [found, is_new] = column.child_named.try_emplace(name, column.children.size());
        place = found->second;
        if (!is_new) return at;
        // A name is compared with the text as it is spelt, so it must need no escape.
        if (!std::all_of(name.begin(), name.end(), is_plain)) return nullptr;
        column.children.emplace_back().name = name;
        return at;
    }

    // False if a key came twice, or if the keys are so rare that the nulls would fill the memory.
    bool catch_up(JsonColumn& child, size_t rows) {
        if (child.size() > rows || (nulls_left_ -= rows - child.size()) < 0) return false;
        child.pad(rows);
        return true;
    }

    bool finish(JsonColumn& column) {
        for (JsonColumn& child : column.children) {
            const bool is_field = column.kind == JsonColumn::kObject;
            if ((is_field && !catch_up(child, column.size())) || !finish(child)) return false;
        }
        return true;
    }

    const uint8_t* list(const uint8_t* at, JsonColumn& column, int depth) {
        if (!column.becomes(JsonColumn::kList)) return nullptr;
        if (column.children.empty()) column.children.emplace_back();
        JsonColumn& items = column.children[0];
        if (*(at = after_blanks(at)) != ']')
            while ((at = value(at, items, depth)) && *at == ',') at = after_blanks(at + 1);
        column.add(items.size());
        return at && *at == ']' ? at + 1 : nullptr;
    }

    static const uint8_t* number(const uint8_t* at, JsonColumn& column) {
        Decimal number;
        if (!(at = scan(at, '.', number))) return nullptr;
        const int sign = 1 - 2 * int(number.is_negative);
        if (number.is_integer) {
            // -0 would differ as a float, should the column turn out to hold those.
            const bool is_odd = number.is_negative && !number.digits;
            if (number.count > kMostDigits || number.digits >> 63 || is_odd) return nullptr;
            int64_t whole = int64_t(number.digits) * sign;
            if (!column.becomes(JsonColumn::kInteger))
                if (column.kind != JsonColumn::kReal || !make_real(whole)) return nullptr;
            column.add(whole);
            return at;
        }
        if (!column.becomes(JsonColumn::kReal)) {
            if (column.kind != JsonColumn::kInteger) return nullptr;
            if (!std::all_of(column.values.begin(), column.values.end(), make_real)) return nullptr;
            column.kind = JsonColumn::kReal;
        }
        double size;
        if (!by_one_operation(number, size) && !by_long_division(number, size) &&
            !by_the_c_library(number, size))
            return nullptr;
        column.add(bits_of(size * sign));
        return at;
    }

    static bool make_real(int64_t& value) {
        const bool is_exact = -kExact < value && value < kExact;
        value = bits_of(double(value));
        return is_exact;
    }

    static int64_t bits_of(double value) {
        int64_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        return bits;
    }

    // From after the opening quote. The caller checks that the text is UTF-8.
    static const uint8_t* string(const uint8_t* at, std::string& out) {
        constexpr std::string_view kLetters = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
        while (at) {
            const uint8_t* const start = at;
            while (is_plain(*at)) ++at;
            out.append(reinterpret_cast<const char*>(start), at - start);
            if (*at != '\\') return *at == '"' ? at + 1 : nullptr;
            const size_t which = kLetters.find(char(at[1]));
            if (which != kLetters.npos) out += kMeanings[which];
            at = which != kLetters.npos ? at + 2 : code_point(at, out);
        }
        return nullptr;
    }

    // \uXXXX, or a pair of them.
    static const uint8_t* code_point(const uint8_t* at, std::string& out) {
        uint32_t code, low;
        if (!(at = utf16_unit(at, code)) || code >> 10 == 0xDC00 >> 10) return nullptr;
        if (code >> 10 == 0xD800 >> 10) {
            if (!(at = utf16_unit(at, low)) || low >> 10 != 0xDC00 >> 10) return nullptr;
            code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
        }
        constexpr uint8_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
        int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        out += char(kLeads[more] | code >> 6 * more);
        while (more--) out += char(0x80 | (code >> 6 * more & 0x3F));
        return at;
    }

    static const uint8_t* utf16_unit(const uint8_t* at, uint32_t& unit) {
        if (at[0] != '\\' || at[1] != 'u') return nullptr;
        unit = 0;
        for (int i = 2; i < 6; ++i) {
            const uint8_t letter = (at[i] | 32) - 'a';
            if (!is_digit(at[i]) && letter >= 6) return nullptr;
            unit = unit << 4 | (is_digit(at[i]) ? at[i] - '0' : letter + 10);
        }
        return at + 6;
    }

    static bool is_plain(uint8_t byte) { return byte >= ' ' && byte != '"' && byte != '\\'; }

    // If so, a byte follows the word.
    bool starts_with(const uint8_t* at, std::string_view word) const {
        if (word.size() >= size_t(end_ - at)) return false;
        for (const char letter : word)
            if (*at++ != uint8_t(letter)) return false;
        return true;
    }

    static const uint8_t* after_blanks(const uint8_t* at) {
        while (*at <= ' ' && (*at == ' ' || *at == '\t' || *at == '\r')) ++at;
        return at;
    }

    const uint8_t* end_ = nullptr;
    int64_t nulls_left_ = 0;
};

}  // namespace text
