// How NumPy's objects begin, in NumPy 1 and 2 alike. The buffer protocol would take several times
// as long as copying a short row, and would leave an allocation behind on every array.
#pragma once

#include <cstdint>
#include <cstring>

#include "bindings.hpp"

struct ArrayHead {
    PyObject_HEAD
    uint8_t* data;
    int rank;
    Py_ssize_t* shape;
    Py_ssize_t* strides;
    PyObject* base;
    PyObject* dtype;
    int flags;
    PyObject* weak_references;
};
constexpr int kContiguous = 0x1, kOwnsData = 0x4, kAligned = 0x100, kWritable = 0x400;

struct DtypeHead {
    PyObject_HEAD
    PyTypeObject* scalar_type;
    char kind, letter, byte_order;
};

// Whether it is a plain `np.ndarray`, and of no subclass.
inline bool is_array(PyObject* object) {
    static PyTypeObject* array_type = nullptr;
    PyTypeObject* type = Py_TYPE(object);
    if (type != array_type) {
        const bool is_static = !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE);
        if (!is_static || std::strcmp(type->tp_name, "numpy.ndarray") != 0) return false;
        array_type = type;
    }
    return true;
}

inline const ArrayHead* head_of(PyObject* array) {
    return reinterpret_cast<const ArrayHead*>(array);
}

inline const DtypeHead* dtype_of(const ArrayHead* array) {
    return reinterpret_cast<const DtypeHead*>(array->dtype);
}
