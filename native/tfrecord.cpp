// Binds the TFRecord kernels, which live in tfrecord/ and know nothing of Python.
#include <optional>

#include "bindings.hpp"
#include "tfrecord/survey.hpp"

using namespace tfrecord;

namespace {

using Buffer = Vector<const uint8_t>;
using Index = Vector<const int64_t>;

Span span_of(const Buffer& buffer) { return {buffer.data(), buffer.data() + buffer.size()}; }

Spans spans_of(const Buffer& buffer, const Index& starts, const Index& sizes, size_t trailer = 0) {
    if (starts.size() != sizes.size()) throw std::invalid_argument("each start needs one size");
    return Spans(span_of(buffer), starts.data(), sizes.data(), starts.size(), trailer);
}

template <typename As, typename T>
nb::object to_numpy(Growing<T>& items) {
    static_assert(sizeof(As) == sizeof(T));
    const size_t size = items.size;
    T* data = items.release();
    nb::capsule owner(data, [](void* memory) noexcept { std::free(memory); });
    return nb::cast(nb::ndarray<nb::numpy, As, nb::ndim<1>>(data, {size}, owner));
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

void checksums(Buffer buffer, Index starts, Index sizes, Vector<uint32_t> out) {
    if (out.size() != starts.size()) throw std::invalid_argument("out needs an item for each span");
    nb::gil_scoped_release released;
    const Spans spans = spans_of(buffer, starts, sizes);
    for (size_t i = 0; i < spans.count; ++i) {
        spans.prefetch_after(i);
        out.data()[i] = checksum(spans[i]);
    }
}

void join_spans(Buffer buffer, Index starts, Index sizes, Vector<uint8_t> out) {
    nb::gil_scoped_release released;
    const Spans spans = spans_of(buffer, starts, sizes);
    size_t used = 0;
    for (size_t i = 0; i < spans.count; ++i) {
        const Span span = spans[i];
        if (span.size() > out.size() - used) throw std::invalid_argument("out is too small");
        if (!span.empty()) std::memcpy(out.data() + used, span.at, span.size());
        used += span.size();
    }
}

nb::list spans_as_bytes(Buffer buffer, Index starts, Index sizes) {
    const Spans spans = spans_of(buffer, starts, sizes);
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

nb::tuple parse_examples(Buffer buffer, Index starts, Index sizes, nb::sequence wanted, bool verify,
                         bool closed) {
    std::vector<Field> fields;
    for (nb::handle item : wanted) fields.push_back(field_of(item));
    std::optional<Parser> parser;
    {
        nb::gil_scoped_release released;
        parser.emplace(fields, spans_of(buffer, starts, sizes, verify ? kFooter : 0), verify, closed);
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

nb::tuple survey_examples(Buffer buffer, Index starts, Index sizes, bool verify, size_t most_names) {
    std::optional<Survey> survey;
    {
        nb::gil_scoped_release released;
        survey.emplace(spans_of(buffer, starts, sizes, verify ? kFooter : 0), verify, most_names);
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
    const auto buffer = nb::arg("buffer").noconvert(), out = nb::arg("out").noconvert();
    const auto starts = nb::arg("starts"), sizes = nb::arg("sizes"), verify = nb::arg("verify");
    module.def("record_bounds", &record_bounds, buffer, nb::arg("longest"));
    module.def("checksums", &checksums, buffer, starts, sizes, out);
    module.def("join_spans", &join_spans, buffer, starts, sizes, out);
    module.def("spans_as_bytes", &spans_as_bytes, buffer, starts, sizes);
    module.def("parse_examples", &parse_examples, buffer, starts, sizes, nb::arg("fields"), verify,
               nb::arg("closed"));
    module.def("survey_examples", &survey_examples, buffer, starts, sizes, verify,
               nb::arg("most_names"));
}
