// Runs the TFRecord kernels on cases from standard input, and prints a line of numbers for each.
// tests/formats/tfrecord/fuzz.py builds it with sanitizers, and compares the lines with the twins'.
#include <cstdio>
#include <map>
#include <memory>
#include <random>

#include "../tfrecord/survey.hpp"

using namespace tfrecord;

namespace {

using Bytes = std::vector<uint8_t>;

int64_t read_number() {
    uint8_t bytes[8];
    if (std::fread(bytes, 1, 8, stdin) != 8) std::exit(3);
    return int64_t(load<uint64_t>(bytes));
}

Bytes read_string() {
    Bytes bytes(read_number());
    if (!bytes.empty() && std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size())
        std::exit(3);
    return bytes;
}

void print(std::initializer_list<int64_t> numbers) {
    for (int64_t number : numbers) std::printf("%lld ", static_cast<long long>(number));
}

template <typename T>
void print(const Growing<T>& items) {
    print({int64_t(items.size)});
    for (size_t i = 0; i < items.size; ++i) print({int64_t(items.data()[i])});
}

// Each string gets an allocation of exactly its size, so that reading one byte too far is caught.
class Isolated {
public:
    Isolated(const std::vector<Bytes>& strings, size_t trailer) : trailer_(trailer) {
        int64_t base = 0;
        for (const Bytes& string : strings) {
            uint8_t* copy = owned_.emplace_back(new uint8_t[string.size()]).get();
            memory_.parts.push_back({copy, std::copy(string.begin(), string.end(), copy)});
            memory_.bases.push_back(uint64_t(base));
            starts_.push_back(base);
            sizes_.push_back(int64_t(string.size() - trailer));
            base += int64_t(string.size()) + 1;
        }
    }

    Spans spans() const {
        return {memory_, starts_.data(), sizes_.data(), starts_.size(), trailer_};
    }

    // The size and the bytes of a span, which the twins give from memory of their own.
    void print_span(int64_t start, int64_t size) const {
        const Span span = Spans(memory_, &start, &size, 1, 0)[0];
        print({size});
        for (const uint8_t* at = span.at; at != span.end; ++at) print({*at});
    }

private:
    size_t trailer_;
    std::vector<std::unique_ptr<uint8_t[]>> owned_;
    Memory memory_;
    std::vector<int64_t> starts_, sizes_;
};

void print(const std::vector<Failure>& failures, const Isolated& records) {
    print({int64_t(failures.size())});
    for (const Failure& f : failures) {
        const bool has_name = f.verdict == Verdict::kUnexpected;
        print({f.record, int(f.verdict), f.field, has_name ? 0 : f.found});
        has_name ? records.print_span(f.found, f.size) : print({0});
    }
}

void mutate(Bytes& record, std::mt19937& random) {
    const size_t at = random() % (record.size() + 1);
    const unsigned how = at == record.size() ? 0 : random() % 8;
    if (how == 0) record.insert(record.begin() + at, uint8_t(random()));
    else if (how == 1) record.erase(record.begin() + at);
    else if (how == 2) record.resize(at);
    else if (how == 3) record[at] = uint8_t(random());
    else if (how < 6) record[at] ^= uint8_t(1 << random() % 8);
    else record[at] = uint8_t(record[at] + (how == 6 ? 1 : -1));
}

void run_case(std::mt19937& random, int extra_rounds) {
    const bool verify = read_number(), closed = read_number();
    const int64_t most_names = read_number(), longest = read_number();
    std::vector<Field> fields;
    for (int64_t left = read_number(); left; --left) {
        const Bytes name = read_string();
        fields.push_back({std::string(name.begin(), name.end()), bool(read_number()),
                          Kind(read_number()), read_number(), read_number(), read_number(),
                          bool(read_number())});
    }
    std::vector<Bytes> records(read_number());
    for (Bytes& record : records) record = read_string();
    const Isolated isolated(records, verify ? kFooter : 0), file({read_string()}, 0);

    const Parser parser(fields, isolated.spans(), verify, closed);
    for (const Column& column : parser.columns) {
        if (column.field.kind == kUnset) continue;
        if (column.field.kind == kFloat) print(column.floats);
        else if (column.field.kind == kInt) print(column.words);
        else
            for (size_t i = 0; i < column.words.size; i += 2)
                isolated.print_span(column.words.data()[i], column.words.data()[i + 1]);
        if (column.varies) print(column.offsets);
        if (column.field.is_list) print(column.step_offsets);
    }
    print(parser.failures, isolated);

    const Survey survey(isolated.spans(), verify, size_t(most_names));
    std::map<std::pair<std::string, bool>, size_t> sorted;
    for (size_t i = 0; i < survey.tallies.size(); ++i) {
        const Names::Name& name = survey.names.all[i];
        sorted[{std::string(name.text.at, name.text.end), name.is_list}] = i;
    }
    for (const auto& [key, i] : sorted) {
        const Tally& t = survey.tallies[i];
        if (t.records == 0) continue;
        const Names::Name& name = survey.names.all[i];
        for (Span text = name.text; !text.empty(); ++text.at) print({*text.at});
        print({name.is_list, t.records, t.kinds, t.first_with[kBytes], t.first_with[kFloat],
               t.first_with[kInt], t.counts.least, t.counts.most, t.steps.least, t.steps.most});
    }
    print(survey.failures, isolated);

    const Span whole = file.spans()[0];
    const Frames frames = find_records(whole, uint64_t(longest));
    print(frames.bounds);
    print({int(frames.stop), checksum(whole), crc_portable(whole) == crc32c(whole)});
    std::printf("\n");

    // The twins are slow, so further mutants are only run, for the sanitizers to watch.
    for (Bytes& record : records) record.resize(record.size() - (verify ? kFooter : 0));
    for (int round = 0; round < extra_rounds; ++round) {
        std::vector<Bytes> mutants = records;
        for (Bytes& mutant : mutants) mutate(mutant, random);
        const Isolated more(mutants, 0);
        Parser(fields, more.spans(), false, closed);
        Survey(more.spans(), false, size_t(most_names));
    }
}

}  // namespace

int main() {
    std::mt19937 random{uint32_t(read_number())};
    const int extra_rounds = int(read_number());
    for (int64_t left = read_number(); left; --left) run_case(random, extra_rounds);
}
