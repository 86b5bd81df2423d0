// Binds the kernels for tables, and checks the sizes that they rely on.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "array_head.hpp"
#include "bindings.hpp"
#include "gil.hpp"
#include "text/columns.hpp"
#include "text/json.hpp"
#include "text/numbers.hpp"
#include "text/spans.hpp"

using namespace text;

namespace {

constexpr size_t kLongText = 64 << 10, kStretch = 16 << 10;

template <typename T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Each stretch is counted just after it is copied, while it is in the processor's cache.
nb::tuple joined_lines(Vector<const uint8_t> first, Vector<const uint8_t> second) {
    const size_t size = first.size() + second.size();
    nb::object joined = nb::steal(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(size)));
    if (!joined) throw nb::python_error();
    uint8_t* const text = reinterpret_cast<uint8_t*>(PyBytes_AsString(joined.ptr()));
    size_t count = 0, filled = 0;
    {
        ReleaseGilIf released(size >= kLongText);
        for (const auto* part : {&first, &second}) {
            for (size_t at = 0; at < part->size(); at += kStretch) {
                const size_t length = std::min(kStretch, part->size() - at);
                std::memcpy(text + filled, part->data() + at, length);
                const bool parts_crlf = filled && text[filled - 1] == '\r' && text[filled] == '\n';
                count += count_lines(text + filled, length) - parts_crlf;
                filled += length;
            }
        }
    }
    return nb::make_tuple(joined, count);
}

template <typename Items>
nb::bytes bytes_of(const Items& items) {
    return nb::bytes(items.data(), items.size() * sizeof(items[0]));
}

// The bounds and the bytes of each column of text, or None.
nb::object read_cells(Vector<const uint8_t> data, uint8_t delimiter, uint8_t decimal_mark,
                      uint8_t quote, nb::bytes header, std::vector<std::string> gaps,
                      Vector<const uint8_t> column_kinds, Matrix<float> singles,
                      Matrix<double> doubles, Matrix<int64_t> integers) {
    if (data.size() > INT32_MAX) return nb::none();
    std::vector<Kind> kinds;
    size_t widths[kUnwanted + 1] = {};
    for (size_t i = 0; i < column_kinds.size(); ++i) {
        const uint8_t kind = column_kinds.data()[i];
        if (kind > kUnwanted) throw std::invalid_argument("a column is of no known kind");
        kinds.push_back(Kind(kind));
        ++widths[kind];
    }
    const size_t rows = singles.shape(0);
    if (doubles.shape(0) != rows || integers.shape(0) != rows ||
        singles.shape(1) != widths[kFloat32] || doubles.shape(1) != widths[kFloat64] ||
        integers.shape(1) != widths[kInt64])
        throw std::invalid_argument("the matrices do not fit the columns");
    const Spelling spelling{delimiter, decimal_mark, std::move(gaps), quote,
                            std::string(header.c_str(), header.size())};
    std::vector<TextColumn> texts(widths[kText]);
    bool is_read;
    {
        ReleaseGilIf released(data.size() >= kLongText);
        const Matrices out{singles.data(), doubles.data(), integers.data(), texts.data()};
        is_read =
            NumberReader::read(data.data(), data.data() + data.size(), spelling, kinds, rows, out);
    }
    if (!is_read) return nb::none();
    nb::list found;
    for (const TextColumn& column : texts)
        found.append(nb::make_tuple(bytes_of(column.bounds), bytes_of(column.text)));
    return found;
}

size_t line_count(Vector<const uint8_t> data) {
    ReleaseGilIf released(data.size() >= 16 * kLongText);
    return count_lines(data.data(), data.size());
}

nb::object described(const JsonColumn& column, nb::handle make) {
    static const char* const kKinds[] = {"null", "bool", "int", "float", "str", "list", "object"};
    nb::list children;
    for (const JsonColumn& child : column.children) children.append(described(child, make));
    return make(column.name, kKinds[column.kind], bytes_of(column.valid), bytes_of(column.values),
                bytes_of(column.text), children);
}

nb::object read_json_lines(Vector<const uint8_t> data, nb::handle make) {
    JsonReader reader;
    bool is_read;
    {
        ReleaseGilIf released(data.size() >= kLongText);
        is_read = reader.read(data.data(), data.data() + data.size());
    }
    if (!is_read) return nb::none();
    return nb::make_tuple(described(reader.records, make), bytes_of(reader.lines),
                          bytes_of(reader.starts));
}

// Short ASCII is most text, and Python's decoder takes longer to start than to copy it.
PyObject* decoded(const uint8_t* at, size_t size, bool is_ascii) {
    if (!is_ascii)
        return PyUnicode_DecodeUTF8(reinterpret_cast<const char*>(at), size, "surrogatepass");
    PyObject* const value = PyUnicode_New(size, 127);
    if (value) std::memcpy(PyUnicode_1BYTE_DATA(value), at, size);
    return value;
}

void decode_spans(Vector<const uint8_t> data, Vector<const int64_t> starts,
                  Vector<const int64_t> stops, nb::handle out) {
    const ArrayHead* const head = head_of(out.ptr());
    const size_t count = starts.size();
    constexpr int wanted = kContiguous | kAligned | kWritable;
    if (std::strcmp(Py_TYPE(out.ptr())->tp_name, "numpy.ndarray") != 0 || head->rank != 1 ||
        dtype_of(head)->kind != 'O' || (head->flags & wanted) != wanted ||
        size_t(head->shape[0]) != count || stops.size() != count)
        throw std::invalid_argument("each span needs a start, a stop and a place for an object");
    for (size_t i = 0; i < count; ++i)
        if (uint64_t(starts(i)) > uint64_t(stops(i)) || uint64_t(stops(i)) > data.size())
            throw std::out_of_range("a span lies outside the buffer");
    std::vector<Span> spans;
    {
        // The data may be a mapped file, whose pages should not be waited for with the GIL.
        ReleaseGilIf released(count >= 4096 || data.size() >= (16 << 20));
        spans = surveyed(data.data(), starts.data(), stops.data(), count);
    }
    PyObject** const values = reinterpret_cast<PyObject**>(head->data);
    for (size_t i = 0; i < count; ++i) {
        if (i + kSpansAhead < count) prefetch(data.data() + starts(i + kSpansAhead));
        PyObject* const value =
            spans[i].same_as < i
                ? Py_NewRef(values[spans[i].same_as])
                : decoded(data.data() + starts(i), stops(i) - starts(i), spans[i].is_short_ascii);
        if (!value) throw nb::python_error();
        Py_XSETREF(values[i], value);
    }
}

template <typename T>
void stack_columns(std::vector<Vector<const T>> given, Matrix<T> out) {
    std::vector<const T*> starts;
    for (const auto& column : given)
        if (column.size() == out.shape(0)) starts.push_back(column.data());
    if (starts.size() != given.size() || given.size() != out.shape(1))
        throw std::invalid_argument("the matrix does not fit the columns");
    ReleaseGilIf released(out.nbytes() >= kLongText);
    columns::stack(starts, out.shape(0), out.data());
}

template <typename T>
void gather_columns(Matrix<const T> matrix, Vector<const int64_t> rows,
                    std::vector<size_t> positions, Matrix<T> out) {
    if (out.shape(0) != positions.size() || out.shape(1) != rows.size())
        throw std::invalid_argument("out does not have the shape of the chosen values");
    // A large matrix may be a mapped file, where even one row can mean waiting for the disk.
    ReleaseGilIf released(out.nbytes() >= kLongText || matrix.nbytes() >= (16 << 20));
    bool outside = false;
    for (size_t i = 0; i < rows.size(); ++i) outside |= uint64_t(rows(i)) >= matrix.shape(0);
    for (const size_t position : positions) outside |= position >= matrix.shape(1);
    if (outside) throw std::out_of_range("a row or a column lies outside the matrix");
    columns::gather(matrix.data(), matrix.shape(1), rows.data(), rows.size(), positions,
                    out.data());
}

template <typename... Ts>
void bind_columns(nb::module_& module) {
    const auto exact = nb::arg().noconvert();
    (module.def("stack_columns", &stack_columns<Ts>, exact, exact), ...);
    (module.def("gather_columns", &gather_columns<Ts>, exact, nb::arg(), nb::arg(), exact), ...);
}

}  // namespace

void bind_text(nb::module_& module) {
    module.def("read_cells", &read_cells, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
               nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg().noconvert(),
               nb::arg().noconvert());
    bind_columns<uint64_t, uint32_t, uint16_t, uint8_t>(module);
    module.def("decode_spans", &decode_spans);
    module.def("read_json_lines", &read_json_lines);
    module.def("joined_lines", &joined_lines);
    module.def("line_count", &line_count);
}
