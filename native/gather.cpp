// Copies the chosen rows of some arrays into dense ones.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>
#if __has_include(<unistd.h>)
#include <unistd.h>
#endif

#include "array_head.hpp"
#include "dispatch.hpp"
#include "gil.hpp"

namespace {

constexpr size_t kCacheLine = 64, kVector = 32;

struct Copy {
    const uint8_t* source;
    int64_t stride;
    size_t width;
    const int64_t* rows;
    size_t count;
    uint8_t* out;
};

// The size of a core's second-level cache, or a usual one where the system does not tell it.
size_t core_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
    static const long size = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (size > 0) return size_t(size);
#endif
    return 1 << 20;
}

// Into the first-level cache, or with a lower `kLocality` only into the second.
template <int kLocality = 3>
ALWAYS_INLINE void prefetch([[maybe_unused]] const uint8_t* from, size_t size) {
#ifdef __GNUC__
    for (size_t at = 0; at < size; at += kCacheLine) __builtin_prefetch(from + at, 0, kLocality);
#endif
}

// Random rows miss the cache, so each is requested so many rows before it is copied.
ALWAYS_INLINE size_t rows_ahead(size_t width) { return std::clamp<size_t>(4096 / width, 1, 64); }

ALWAYS_INLINE const uint8_t* row_of(const Copy& job, size_t i, size_t width) {
    const size_t later = i + rows_ahead(width);
    if (later < job.count) {
        const uint8_t* row = job.source + job.rows[later] * job.stride;
        if (width <= kCacheLine) {  // The second level can wait for more rows at once.
            prefetch<2>(row, 1);
            if (width > 8) prefetch<2>(row + width - 1, 1);
        } else {  // The hardware takes over in a long row.
            const size_t fetched = std::min(width, 16 * kCacheLine);
            prefetch(row, fetched);
            prefetch(row + fetched - 1, 1);
        }
    }
    return job.source + job.rows[i] * job.stride;
}

template <size_t kSize>
ALWAYS_INLINE void move(uint8_t* to, const uint8_t* from) {
#ifdef __GNUC__
    if constexpr (kSize == kVector) {  // GCC would make two moves of memcpy, even with AVX2.
        typedef uint8_t Whole __attribute__((vector_size(kVector), aligned(1), may_alias));
        *reinterpret_cast<Whole*>(to) = *reinterpret_cast<const Whole*>(from);
        return;
    }
#endif
    std::memcpy(to, from, kSize);
}

// Rows of `kMove` bytes or more, in moves of that size, of which the last may overlap the one
// before it. A call of memcpy for each row would cost as much as the copy.
template <size_t kMove, bool kExactly = false>
ALWAYS_INLINE void copy_rows(const Copy job) {
    const size_t width = kExactly ? kMove : job.width;
    for (size_t i = 0; i < job.count; ++i) {
        const uint8_t* from = row_of(job, i, width);
        uint8_t* to = job.out + i * width;
        for (size_t at = 0; at + kMove < width; at += kMove) {
            // A line must be fetched before it can be written to.
            if (kMove == kVector) prefetch(to + at + 2048, 1);
            move<kMove>(to + at, from + at);
        }
        move<kMove>(to + width - kMove, from + width - kMove);
    }
}

template <size_t kMove = kVector>
ALWAYS_INLINE void copy_any_rows(const Copy job) {
    if (job.width == kMove) return copy_rows<kMove, true>(job);
    if (job.width > kMove) return copy_rows<kMove>(job);
    if constexpr (kMove > 1) copy_any_rows<kMove / 2>(job);
}

#ifdef FEEDLINE_X86
// Stores past the cache, which saves fetching each line that is about to be overwritten.
TARGET_AVX2 void stream_rows(const Copy job) {
    const size_t ahead = rows_ahead(job.width);
    for (size_t i = 0; i < job.count; ++i) {
        const size_t later = std::min(i + ahead, job.count - 1);
        const uint8_t* next = job.source + job.rows[later] * job.stride;
        const auto* from = reinterpret_cast<const __m256i*>(job.source + job.rows[i] * job.stride);
        auto* to = reinterpret_cast<__m256i*>(job.out + i * job.width);
        for (size_t at = 0; at < job.width / kVector; ++at) {
            prefetch(next + at * kVector, 1);
            _mm256_stream_si256(to + at, _mm256_loadu_si256(from + at));
        }
    }
    _mm_sfence();
}

TARGET_AVX2 void copy_with_avx2(const Copy job) {
    // Streaming pays for long rows that would not stay in the cache, and needs them aligned.
    const bool is_aligned = (reinterpret_cast<uintptr_t>(job.out) | job.width) % kVector == 0;
    if (is_aligned && job.width >= 8 * kCacheLine && job.count * job.width > core_cache_bytes())
        return stream_rows(job);
    copy_any_rows(job);
}
#endif

void copy(const Copy job) {
#ifdef FEEDLINE_X86
    if (__builtin_cpu_supports("avx2")) return copy_with_avx2(job);
#endif
    copy_any_rows(job);
}

Copy checked_copy(nb::handle source, const Vector<const int64_t>& rows, nb::handle out) {
    if (!is_array(source.ptr()) || !is_array(out.ptr()))
        throw std::invalid_argument("each source and each out must be an array");
    const ArrayHead *from = head_of(source.ptr()), *to = head_of(out.ptr());
    const nb::handle dtype(from->dtype), out_dtype(to->dtype);
    if (nb::cast<bool>(dtype.attr("hasobject")) || !dtype.equal(out_dtype))
        throw std::invalid_argument("a source and its out need one dtype, without objects");
    constexpr int wanted = kContiguous | kWritable;
    if (from->rank == 0 || to->rank != from->rank || size_t(to->shape[0]) != rows.size() ||
        !std::equal(from->shape + 1, from->shape + from->rank, to->shape + 1) ||
        (to->flags & wanted) != wanted)
        throw std::invalid_argument("out does not have the size of the chosen rows");
    Py_ssize_t width = nb::cast<Py_ssize_t>(dtype.attr("itemsize"));
    for (int axis = from->rank - 1; axis > 0; width *= from->shape[axis--])
        if (from->shape[axis] > 1 && from->strides[axis] != width)
            throw std::invalid_argument("each source row must be contiguous");
    return {from->data, from->strides[0], size_t(width), rows.data(), rows.size(), to->data};
}

// One call serves all the columns of a block, since each return waits for the GIL.
void gather(nb::tuple sources, Vector<const int64_t> rows, nb::tuple outs) {
    if (sources.size() != outs.size()) throw std::invalid_argument("each source needs one out");
    std::vector<Copy> jobs;
    int64_t last_row = INT64_MAX;
    bool is_long = rows.size() * sources.size() >= 4096;
    for (size_t i = 0; i < sources.size(); ++i) {
        jobs.push_back(checked_copy(sources[i], rows, outs[i]));
        const int64_t length = head_of(sources[i].ptr())->shape[0];
        const size_t width = jobs.back().width;
        last_row = std::min(last_row, length - 1);
        // A large source may be a mapped file, where even one row can mean waiting for the disk.
        is_long |= rows.size() * width >= (64 << 10) || length * width >= (16 << 20);
    }

    ReleaseGilIf released(is_long);
    // The sign bit tells of a row outside. Unlike a comparison, this is vectorised anywhere.
    uint64_t signs = 0;
    const int64_t* chosen = rows.data();
    for (size_t i = 0, count = rows.size(); i < count; ++i)
        signs |= uint64_t(chosen[i]) | (uint64_t(last_row) - uint64_t(chosen[i]));
    if (signs >> 63) throw std::out_of_range("a row lies outside the source");
    for (const Copy& job : jobs) copy(job);
}

}  // namespace

void bind_gather(nb::module_& module) {
    module.def("gather", &gather, nb::arg("sources"), nb::arg("rows"), nb::arg("outs"));
}
