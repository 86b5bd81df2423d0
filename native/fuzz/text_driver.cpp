// Runs the text kernels on random tables, whole and mutated, and compares each number that they
// accept with the C library's. tests/formats/text_tables/fuzz.py builds it with sanitizers.
// Text cells and JSON are run for their use of memory: the tests compare their values.
#include <cstdio>
#include <memory>
#include <random>
#include <sstream>

#include "../text/json.hpp"
#include "../text/numbers.hpp"

using namespace text;

namespace {

std::mt19937_64 draw;

std::string digits(size_t count) {
    std::string text;
    while (text.size() < count) text += char('0' + (draw() % 4 ? draw() % 10 : draw() % 2 * 9));
    return text;
}

// Just below, at or just above the middle between two neighbours, where rounding twice shows.
template <typename T>
std::string near_a_tie() {
    const T low = std::ldexp(T(draw() >> 11), int(draw() % 130) - 110);
    const long double tie = (static_cast<long double>(low) + std::nextafter(low, T(INFINITY))) / 2;
    char text[80];
    std::snprintf(text, sizeof text, "%.*Le", int(6 + draw() % 16), tie);
    return text;
}

std::string random_cell(Kind kind) {
    const std::string sign = draw() % 2 ? "-" : "";
    if (kind != kInt64 && draw() % 3 == 0)
        return sign + (kind == kFloat32 ? near_a_tie<float>() : near_a_tie<double>());
    std::string text = sign + std::to_string(draw() >> (1 + draw() % 63));
    if (kind == kInt64) return text;
    if (draw() % 4) text += '.' + digits(1 + draw() % (draw() % 8 ? 12 : 30));
    if (draw() % 4 == 0) text += "e-" + std::to_string(draw() % (draw() % 16 ? 20 : 400));
    return draw() % 30 ? text : "NA";
}

void mutate(std::string& text) {
    static const std::string kBytes("09.,;-+eE \t\r\n\n\0N\xff\"\\u{}[]:", 25);
    const size_t at = draw() % (text.size() + 1);
    const size_t gone = draw() % 8 ? draw() % 2 : text.size();
    text.replace(at, gone, draw() % 8 ? draw() % 2 : 500, kBytes[draw() % kBytes.size()]);
}

template <typename T>
bool equals(T found, T expected, const std::string& cell) {
    return cell == "NA" || cell.empty() ? std::isnan(found)
                                        : std::memcmp(&found, &expected, sizeof(T)) == 0;
}

bool is_read_right(const std::string& text, char delimiter, const std::vector<Kind>& kinds,
                   Matrices found) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
        std::istringstream cells(line);
        for (Kind kind : kinds) {
            std::string spaced, cell;
            delimiter == ' ' ? cells >> spaced : std::getline(cells, spaced, delimiter);
            std::istringstream(spaced) >> cell;
            const char* spelt = cell.c_str();
            if (kind == kFloat32   ? !equals(*found.singles++, std::strtof(spelt, nullptr), cell)
                : kind == kFloat64 ? !equals(*found.doubles++, std::strtod(spelt, nullptr), cell)
                                   : *found.integers++ != std::stoll(cell))
                return false;
        }
    }
    return true;
}

// The cells that were accepted. Each buffer has exactly its size, so that any overrun is caught.
size_t run_case() {
    std::vector<Kind> kinds(1 + draw() % 4);
    size_t rows = 1 + draw() % 3, widths[3] = {};
    for (Kind& kind : kinds) ++widths[kind = Kind(draw() % 3)];
    const char delimiter = ",;\t "[draw() % 4];
    std::string text;
    for (size_t cell = 0; cell < rows * kinds.size(); ++cell) {
        text += (draw() % 8 ? "" : " ") + random_cell(kinds[cell % kinds.size()]);
        if ((cell + 1) % kinds.size()) text += delimiter;
        else text += draw() % 4 ? "\n" : "\r\n";
    }
    while (draw() % 2) mutate(text);
    const std::unique_ptr<uint8_t[]> bytes(new uint8_t[text.size()]);
    const uint8_t* const end = std::copy(text.begin(), text.end(), bytes.get());
    if (draw() % 8) rows = count_lines(bytes.get(), text.size());
    const std::unique_ptr<float[]> singles(new float[rows * widths[kFloat32]]);
    const std::unique_ptr<double[]> doubles(new double[rows * widths[kFloat64]]);
    const std::unique_ptr<int64_t[]> integers(new int64_t[rows * widths[kInt64]]);
    const Matrices out{singles.get(), doubles.get(), integers.get()};
    const Spelling spelling{uint8_t(delimiter), '.', {"", "NA"}};
    if (!NumberReader::read(bytes.get(), end, spelling, kinds, rows, out)) return 0;
    if (!is_read_right(text, delimiter, kinds, out)) {
        std::printf("This was misread:\n%s", text.c_str());
        std::exit(1);
    }
    return rows * kinds.size();
}

std::vector<uint8_t> mutated(std::string text) {
    while (draw() % 3) mutate(text);
    return {text.begin(), text.end()};
}

void run_words() {
    const auto text = mutated("a b,1.5,\"c\"\",\"\n\"\"\"\",2,\r\n");
    const size_t rows = count_lines(text.data(), text.size());
    std::vector<double> doubles(rows);
    TextColumn words;
    const Matrices out{nullptr, doubles.data(), nullptr, &words};
    NumberReader::read(text.data(), text.data() + text.size(), {',', '.', {""}, '"', "t,x,u"},
                       {kText, kFloat64, kUnwanted}, rows, out);
}

bool is_whole(const JsonColumn& column) {
    const size_t end = column.values.empty() ? 0 : column.values.back();
    const size_t rows = column.kind == JsonColumn::kList ? end : column.size();
    for (const JsonColumn& child : column.children)
        if (child.size() != rows || !is_whole(child)) return false;
    return column.kind != JsonColumn::kText || end == column.text.size();
}

void run_json() {
    const std::string line =
        R"({"a": [1, null, -2.5e3], "b": [{"c": "\ud83d\ude00\n"}, {}], "d": false})";
    const auto text = mutated(line + "\n{\"d\":true}\n" + line + "\n");
    JsonReader reader;
    if (reader.read(text.data(), text.data() + text.size()) && !is_whole(reader.records)) {
        std::printf("These columns differ in length:\n%.*s", int(text.size()), text.data());
        std::exit(1);
    }
}

}  // namespace

int main(int, char** arguments) {
    draw.seed(std::stoull(arguments[2]));
    size_t cells = 0;
    for (long left = std::stol(arguments[1]); left; --left) {
        cells += run_case();
        run_words();
        run_json();
    }
    std::printf("%zu\n", cells);
}
