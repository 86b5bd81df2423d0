// Moves values between a table's columns and a matrix of its rows. T is any type of their size.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace columns {

// So many rows are moved together, while their cache lines stay near.
constexpr size_t kTile = 32, kCacheLine = 64;

template <typename T>
void stack(const std::vector<const T*>& columns, size_t count, T* matrix) {
    const size_t width = columns.size();
    for (size_t start = 0; start < count; start += kTile) {
        const size_t stop = std::min(count, start + kTile);
        for (size_t j = 0; j < width; ++j)
            for (size_t i = start; i < stop; ++i) matrix[i * width + j] = columns[j][i];
    }
}

// `out` gets `count` values for each of `positions`, one column after another.
template <typename T>
void gather(const T* matrix, size_t width, const int64_t* rows, size_t count,
            const std::vector<size_t>& positions, T* out) {
    constexpr size_t kPerLine = kCacheLine / sizeof(T);
    for (size_t start = 0; start < count; start += kTile) {
        const size_t size = std::min(kTile, count - start);
        const size_t later = std::min(kTile, count - start - size);
        const T *tile[kTile], *next[kTile];
        for (size_t i = 0; i < kTile; ++i) {
            tile[i] = matrix + rows[start + std::min(i, size - 1)] * width;
            next[i] = i < later ? matrix + rows[start + kTile + i] * width : tile[i];
        }
        size_t fetched = SIZE_MAX / 2;
        T* to = out + start;
        for (const size_t& position : positions) {
            // Random rows miss the cache, so the next tile's are requested a line at a time.
            if (position - fetched >= kPerLine || &position == &positions.back()) {
                fetched = position;
#ifdef __GNUC__
                for (const T* row : next) __builtin_prefetch(row + position, 0, 2);
#endif
            }
            for (size_t i = 0; i < size; ++i) to[i] = tile[i][position];
            to += count;
        }
    }
}

}  // namespace columns
