// Widens rows of tokens to the int64 inputs and targets of a language model, in one pass.
#include <cstdint>
#include <stdexcept>

#include "bindings.hpp"
#include "dispatch.hpp"
#include "gil.hpp"

namespace {

template <typename T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

constexpr size_t kCacheLine = 64, kManyTokens = 8 << 10;

template <typename T>
ALWAYS_INLINE void widen(const T* __restrict from, size_t count, int64_t* __restrict to) {
    // A vector that lies across two cache lines costs two stores.
    for (; count && reinterpret_cast<uintptr_t>(to) % kCacheLine; --count) *to++ = *from++;
    for (size_t at = 0; at < count; ++at) to[at] = from[at];
}

template <typename T>
ALWAYS_INLINE void shift_rows(const T* row, size_t rows, size_t width, int64_t* inputs,
                              int64_t* targets) {
    for (; rows; --rows, row += width + 1, inputs += width, targets += width) {
#ifdef __GNUC__
        // Another core has gathered the rows, so they are not in this one's cache.
        for (size_t at = 0; rows > 1 && at < width; at += kCacheLine / sizeof(T))
            __builtin_prefetch(row + width + 1 + at);
#endif
        widen(row, width, inputs);
        widen(row + 1, width, targets);
    }
}

#ifdef FEEDLINE_X86
template <typename T>
TARGET_AVX2 void shift_with_avx2(const T* tokens, size_t rows, size_t width, int64_t* inputs,
                                 int64_t* targets) {
    shift_rows(tokens, rows, width, inputs, targets);
}
#endif

template <typename T>
void shift_tokens(Matrix<const T> tokens, Matrix<int64_t> inputs, Matrix<int64_t> targets) {
    const size_t rows = tokens.shape(0), width = inputs.shape(1);
    if (inputs.shape(0) != rows || targets.shape(0) != rows || targets.shape(1) != width ||
        tokens.shape(1) != width + 1)
        throw std::invalid_argument("inputs and targets must be one column narrower than tokens");
    ReleaseGilIf released(tokens.size() >= kManyTokens);
#ifdef FEEDLINE_X86
    if (__builtin_cpu_supports("avx2"))
        return shift_with_avx2(tokens.data(), rows, width, inputs.data(), targets.data());
#endif
    shift_rows(tokens.data(), rows, width, inputs.data(), targets.data());
}

template <typename T>
void bind_for(nb::module_& module) {
    module.def("shift_tokens", &shift_tokens<T>, nb::arg("tokens").noconvert(),
               nb::arg("inputs").noconvert(), nb::arg("targets").noconvert());
}

}  // namespace

void bind_shift(nb::module_& module) {
    bind_for<uint16_t>(module);
    bind_for<int32_t>(module);
    bind_for<uint32_t>(module);
}
