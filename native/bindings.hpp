// Each kernel file adds its functions to the module through one of these.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void bind_gather(nb::module_& module);
void bind_map_guard(nb::module_& module);
void bind_pad(nb::module_& module);
void bind_permute(nb::module_& module);
void bind_resample(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_shift(nb::module_& module);
void bind_text(nb::module_& module);
void bind_tfrecord(nb::module_& module);
