// The work that is done for each result of a user's function: making it ours, and stacking it.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "array_head.hpp"
#include "gil.hpp"

namespace {

constexpr int kDeepest = 8;
constexpr size_t kLongCopy = 64 << 10;

bool is_array_of_numbers(PyObject* object) {
    if (!is_array(object)) return false;
    const ArrayHead* head = head_of(object);
    const DtypeHead* dtype = dtype_of(head);
    constexpr int wanted = kContiguous | kAligned | kWritable;
    const bool is_number = dtype->kind && std::strchr("biufc", dtype->kind) &&
                           !PyType_HasFeature(dtype->scalar_type, Py_TPFLAGS_HEAPTYPE);
    const bool is_native = dtype->byte_order == '=' || dtype->byte_order == '|';
    return head->rank > 0 && (head->flags & wanted) == wanted && is_number && is_native;
}

// With one reference, which is the caller's, nobody else can reach the object or what only it
// holds. A view of an array, or a tensor over it, would hold another.
nb::object kept_within(nb::handle value, nb::handle copy, nb::handle immutable, int depth) {
    PyObject* object = value.ptr();
    if (Py_REFCNT(object) == 1 && depth < kDeepest) {
        if (PyTuple_CheckExact(object) && PyTuple_GET_SIZE(object)) {
            nb::object made = nb::steal(PyTuple_New(PyTuple_GET_SIZE(object)));
            if (!made) throw nb::python_error();
            for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) {
                nb::object item =
                    kept_within(PyTuple_GET_ITEM(object, i), copy, immutable, depth + 1);
                PyTuple_SET_ITEM(made.ptr(), i, item.release().ptr());
            }
            return made;
        }
        if (PyDict_CheckExact(object) && PyDict_GET_SIZE(object)) {
            nb::dict made;
            PyObject *key, *item;
            for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &item);)
                made[nb::handle(key)] = kept_within(item, copy, immutable, depth + 1);
            return std::move(made);
        }
        if (is_array_of_numbers(object)) {
            const ArrayHead* head = head_of(object);
            if ((head->flags & kOwnsData) && !head->base && !head->weak_references)
                return nb::borrow(value);
        }
    }
    const int found = PySet_Contains(immutable.ptr(), value.type().ptr());
    if (found < 0) throw nb::python_error();
    return found ? nb::borrow(value) : copy(value);
}

nb::object kept(nb::handle value, nb::handle copy, nb::handle immutable) {
    return kept_within(value, copy, immutable, 0);
}

// Where the row's bytes are, or null unless it is just like a row of `out`.
const uint8_t* bytes_of(PyObject* row, const ArrayHead* out, size_t item_bytes) {
    if (out->rank == 1) {
        // A NumPy number lies right behind the head of its object.
        const bool fits = Py_TYPE(row) == dtype_of(out)->scalar_type && item_bytes <= 8;
        return fits ? reinterpret_cast<const uint8_t*>(row) + sizeof(PyObject) : nullptr;
    }
    if (!is_array_of_numbers(row)) return nullptr;
    const ArrayHead* head = head_of(row);
    const bool fits = dtype_of(head)->scalar_type == dtype_of(out)->scalar_type &&
                      head->rank == out->rank - 1 &&
                      std::equal(head->shape, head->shape + head->rank, out->shape + 1);
    return fits ? head->data : nullptr;
}

bool stack_into(nb::handle rows, nb::handle out) {
    if (!PyList_CheckExact(rows.ptr()) && !PyTuple_CheckExact(rows.ptr()))
        throw std::invalid_argument("the rows must be a list or a tuple");
    if (!is_array_of_numbers(out.ptr())) return false;
    const size_t item_bytes = nb::cast<size_t>(out.attr("itemsize"));
    // A tuple keeps its rows alive while other threads run.
    const nb::tuple held(rows);
    const ArrayHead* head = head_of(out.ptr());
    if (size_t(head->shape[0]) != held.size())
        throw std::invalid_argument("out needs one row for each of the rows");
    size_t row_bytes = item_bytes;
    for (int axis = 1; axis < head->rank; ++axis) row_bytes *= head->shape[axis];

    std::vector<const uint8_t*> sources(held.size());
    for (size_t i = 0; i < sources.size(); ++i)
        if (!(sources[i] = bytes_of(PyTuple_GET_ITEM(held.ptr(), i), head, item_bytes)))
            return false;
    ReleaseGilIf released(row_bytes * sources.size() >= kLongCopy);
    for (size_t i = 0; i < sources.size() && row_bytes; ++i)
        std::memmove(head->data + i * row_bytes, sources[i], row_bytes);
    return true;
}

}  // namespace

void bind_rows(nb::module_& module) {
    module.def("kept", &kept, nb::arg("value").none(), nb::arg("copy"), nb::arg("immutable"));
    module.def("stack_into", &stack_into, nb::arg("rows"), nb::arg("out"));
}
