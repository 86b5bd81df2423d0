// Binds the TFRecord kernels, which live in tfrecord/ and know nothing of Python.
#include <optional>

#include "bindings.hpp"
#include "tfrecord/survey.hpp"

using namespace tfrecord;

namespace {

using Buffer = Vector<const uint8_t>;
using Index = Vector<const int64_t>;

Span span_of(const Buffer& buffer) { return {buffer.data(), buffer.data() + buffer.size()}; }

// The arguments that name spans. It holds the buffers, so it must end while the GIL is held.
class Chosen {
public:
    Chosen(nb::handle scattered, Index starts, Index sizes) : starts_(starts), sizes_(sizes) {
        for (nb::handle part : scattered[0]) {
            held_.push_back(nb::cast<Buffer>(part, false));
            memory_.parts.push_back(span_of(held_.back()));
        }
        for (nb::handle base : scattered[1]) memory_.bases.push_back(nb::cast<uint64_t>(base));
        if (memory_.bases.size() != held_.size())
            throw std::invalid_argument("each part needs a base");
        if (starts.size() != sizes.size()) throw std::invalid_argument("each start needs one size");
    }

    Spans spans(size_t trailer = 0) const {
        return Spans(memory_, starts_.data(), sizes_.data(), starts_.size(), trailer);
    }

private:
    std::vector<Buffer> held_;
    Memory memory_;
    Index starts_, sizes_;
};

template <typename As, typename T>
nb::object to_numpy(Growing<T>& items) {
    static_assert(sizeof(As) == sizeof(T));
    const size_t size = items.size;
    T* data = items.release();
    nb::capsule owner(data, [](void* memory) noexcept { std::free(memory); });
    nb::object array = nb::cast(nb::ndarray<nb::numpy, As, nb::ndim<1>>(data, {size}, owner));
    // It arrives as `longlong`, which equals NumPy's `int64` and yet is another scalar type.
    return std::is_same_v<As, int64_t> ? array.attr("view")("int64") : array;
}

nb::list to_list(const std::vector<Failure>& failures) {
    nb::list list;
    for (const Failure& f : failures)
        list.append(nb::make_tuple(f.record, int(f.verdict), f.field, f.found, f.size));
    return list;
}

nb::tuple record_bounds(Buffer buffer, uint64_t longest) {
    Frames frames = [&] {
        nb::gil_scoped_release released;
        return find_records(span_of(buffer), longest);
    }();
    return nb::make_tuple(to_numpy<int64_t>(frames.bounds), int(frames.stop));
}

void checksums(nb::handle buffer, Index starts, Index sizes, Vector<uint32_t> out) {
    if (out.size() != starts.size()) throw std::invalid_argument("out needs an item for each span");
    const Chosen chosen(buffer, starts, sizes);
    nb::gil_scoped_release released;
    const Spans spans = chosen.spans();
    for (size_t i = 0; i < spans.count; ++i) {
        spans.prefetch_after(i);
        out.data()[i] = checksum(spans[i]);
    }
}

nb::object join_spans(nb::handle buffer, Index starts, Index sizes) {
    const Chosen chosen(buffer, starts, sizes);
    Growing<uint8_t> joined;
    {
        nb::gil_scoped_release released;
        const Spans spans = chosen.spans();
        uint8_t* out = joined.room_for(spans.bytes);
        for (size_t i = 0; i < spans.count; ++i) out = std::copy(spans[i].at, spans[i].end, out);
        joined.size = spans.bytes;
    }
    return to_numpy<uint8_t>(joined);
}

nb::list spans_as_bytes(nb::handle buffer, Index starts, Index sizes) {
    const Chosen chosen(buffer, starts, sizes);
    const Spans spans = chosen.spans();
    nb::list values;
    // Long values are filled once the GIL is released. Nothing else can see them until then.
    std::vector<std::pair<char*, Span>> unfilled;
    for (size_t i = 0; i < spans.count; ++i) {
        const Span span = spans[i];
        const char* content = span.size() > 4096 ? nullptr : reinterpret_cast<const char*>(span.at);
        nb::object value = nb::steal(PyBytes_FromStringAndSize(content, Py_ssize_t(span.size())));
        if (!value) throw nb::python_error();
        if (!content && !span.empty()) unfilled.emplace_back(PyBytes_AsString(value.ptr()), span);
        values.append(value);
    }
    if (!unfilled.empty()) {
        nb::gil_scoped_release released;
        for (const auto& [out, span] : unfilled) std::memcpy(out, span.at, span.size());
    }
    return values;
}

Field field_of(nb::handle item) {
    const nb::bytes name = nb::cast<nb::bytes>(item[0]);
    const int kind = nb::cast<int>(item[2]);
    if (kind < kUnset || kind > kInt) throw std::invalid_argument("there is no such kind");
    return {std::string(name.c_str(), name.size()),
            nb::cast<bool>(item[1]),
            Kind(kind),
            nb::cast<int64_t>(item[3]),
            nb::cast<int64_t>(item[4]),
            nb::cast<int64_t>(item[5]),
            nb::cast<bool>(item[6])};
}

nb::tuple parse_examples(nb::handle buffer, Index starts, Index sizes, nb::sequence wanted,
                         bool verify, bool closed) {
    std::vector<Field> fields;
    for (nb::handle item : wanted) fields.push_back(field_of(item));
    const Chosen chosen(buffer, starts, sizes);
    std::optional<Parser> parser;
    {
        nb::gil_scoped_release released;
        parser.emplace(fields, chosen.spans(verify ? kFooter : 0), verify, closed);
    }
    nb::list columns;
    for (Column& column : parser->columns) {
        const Field& field = column.field;
        if (field.kind == kUnset) continue;
        columns.append(nb::make_tuple(
            field.kind == kFloat ? to_numpy<float>(column.floats) : to_numpy<int64_t>(column.words),
            column.varies ? to_numpy<int64_t>(column.offsets) : nb::none(),
            field.is_list ? to_numpy<int64_t>(column.step_offsets) : nb::none()));
    }
    return nb::make_tuple(columns, to_list(parser->failures));
}

nb::tuple survey_examples(nb::handle buffer, Index starts, Index sizes, bool verify,
                          size_t most_names) {
    const Chosen chosen(buffer, starts, sizes);
    std::optional<Survey> survey;
    {
        nb::gil_scoped_release released;
        survey.emplace(chosen.spans(verify ? kFooter : 0), verify, most_names);
    }
    nb::list tallies;
    for (size_t i = 0; i < survey->tallies.size(); ++i) {
        const Tally& t = survey->tallies[i];
        const Names::Name& name = survey->names.all[i];
        if (t.records == 0) continue;
        tallies.append(nb::make_tuple(
            nb::bytes(name.text.at, name.text.size()), name.is_list, t.records, t.kinds,
            nb::make_tuple(t.first_with[kBytes], t.first_with[kFloat], t.first_with[kInt]),
            nb::make_tuple(t.counts.least, t.counts.most),
            nb::make_tuple(t.steps.least, t.steps.most)));
    }
    return nb::make_tuple(tallies, to_list(survey->failures));
}

}  // namespace

void bind_tfrecord(nb::module_& module) {
    const auto buffer = nb::arg("buffer");
    const auto starts = nb::arg("starts"), sizes = nb::arg("sizes"), verify = nb::arg("verify");
    module.def("record_bounds", &record_bounds, nb::arg("buffer").noconvert(), nb::arg("longest"));
    module.def("checksums", &checksums, buffer, starts, sizes, nb::arg("out").noconvert());
    module.def("join_spans", &join_spans, buffer, starts, sizes);
    module.def("spans_as_bytes", &spans_as_bytes, buffer, starts, sizes);
    module.def("parse_examples", &parse_examples, buffer, starts, sizes, nb::arg("fields"), verify,
               nb::arg("closed"));
    module.def("survey_examples", &survey_examples, buffer, starts, sizes, verify,
               nb::arg("most_names"));
}
