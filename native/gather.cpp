// Copies chosen rows of a byte matrix into a dense one.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "bindings.hpp"

namespace {

constexpr size_t kCacheLine = 64;

inline void prefetch(const uint8_t* address) {
#ifdef __GNUC__
    __builtin_prefetch(address, 0, 2);
#endif
}

struct Copy {
    const uint8_t* source;
    int64_t stride;
    size_t width;
    const int64_t* rows;
    size_t count;
    uint8_t* out;
};

// Random rows miss the cache, so rows are requested well before they are copied.
// A width known at compile time turns memcpy into plain moves; 0 means any width.
template <size_t kWidth>
void copy_rows(const Copy job) {
    const size_t width = kWidth ? kWidth : job.width;
    const size_t fetched = std::min<size_t>(width, 16 * kCacheLine);
    const size_t ahead = std::clamp<size_t>(2048 / width, 2, 32);
    for (size_t i = 0; i < job.count; ++i) {
        if (i + ahead < job.count) {
            const uint8_t* later = job.source + job.rows[i + ahead] * job.stride;
            for (size_t offset = 0; offset < fetched; offset += kCacheLine) prefetch(later + offset);
            if (width > 8) prefetch(later + fetched - 1);
        }
        std::memcpy(job.out + i * width, job.source + job.rows[i] * job.stride, width);
    }
}

void gather(nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu> source,
            Vector<const int64_t> rows, Vector<uint8_t> out) {
    const Copy job{source.data(), source.stride(0), source.shape(1),
                   rows.data(),   rows.size(),      out.data()};
    const uint64_t row_count = source.shape(0);
    if (job.width == 0 || (job.width > 1 && source.stride(1) != 1))
        throw std::invalid_argument("each source row must be contiguous and not empty");
    if (out.size() / job.width != job.count || out.size() % job.width != 0)
        throw std::invalid_argument("out does not have the size of the chosen rows");

    nb::gil_scoped_release released;
    bool outside = false;
    for (size_t i = 0; i < job.count; ++i) outside |= uint64_t(job.rows[i]) >= row_count;
    if (outside) throw std::out_of_range("a row lies outside the source");

    switch (job.width) {
        case 1: return copy_rows<1>(job);
        case 2: return copy_rows<2>(job);
        case 4: return copy_rows<4>(job);
        case 8: return copy_rows<8>(job);
        case 16: return copy_rows<16>(job);
        case 32: return copy_rows<32>(job);
        case 64: return copy_rows<64>(job);
        default: return copy_rows<0>(job);
    }
}

}  // namespace

void bind_gather(nb::module_& module) {
    module.def("gather", &gather, nb::arg("source").noconvert(), nb::arg("rows"),
               nb::arg("out").noconvert());
}
