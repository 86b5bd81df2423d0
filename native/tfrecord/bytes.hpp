// Views of bytes, and an array that grows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <utility>
#include <vector>

// The hot loops are written as small visitors, which are only fast as one function.
#ifdef __GNUC__
#define FEEDLINE_FLATTEN __attribute__((flatten))
#else
#define FEEDLINE_FLATTEN
#endif

namespace tfrecord {

struct Span {
    const uint8_t* at = nullptr;
    const uint8_t* end = nullptr;

    size_t size() const { return size_t(end - at); }
    bool empty() const { return at == end; }
};

// A little-endian number at any address.
template <typename T>
inline T load(const uint8_t* at) {
    T value = 0;
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    for (size_t i = 0; i < sizeof(T); ++i) value |= T(at[i]) << (8 * i);
#else
    std::memcpy(&value, at, sizeof(T));
#endif
    return value;
}

// Buffers that count as one: the first byte of `parts[i]` has the position `bases[i]`, which rise.
struct Memory {
    std::vector<Span> parts;
    std::vector<uint64_t> bases;

    // The bytes at `start`, which must lie in one part, with `trailer` more bytes after them.
    Span at(uint64_t start, uint64_t size, size_t trailer) const {
        size_t part = 0;
        // Shuffled positions would make a branch here a coin toss.
        for (size_t left = parts.size(); left > 1; left -= left / 2)
            part += (bases[part + left / 2] <= start) * (left / 2);
        const uint64_t room = parts.empty() ? 0 : parts[part].size();
        if (parts.empty() || (start -= bases[part]) > room || size > room - start ||
            trailer > room - start - size)
            throw std::out_of_range("a span lies outside the buffer");
        return {parts[part].at + start, parts[part].at + start + size};
    }
};

// Chosen runs of bytes, each of which is known to lie inside its buffer.
class Spans {
public:
    Spans(const Memory& memory, const int64_t* starts, const int64_t* sizes, size_t count,
          size_t trailer)
        : count(count), starts_(starts) {
        spans_.reserve(count);
        for (size_t i = 0; i < count; ++i) {
            spans_.push_back(memory.at(uint64_t(starts[i]), uint64_t(sizes[i]), trailer));
            bytes += spans_.back().size();
        }
    }

    Span operator[](size_t i) const { return spans_[i]; }
    int64_t start(size_t i) const { return starts_[i]; }

    // Shuffled records miss the cache, so they are requested well before they are read.
    void prefetch_after(size_t i) const {
#ifdef __GNUC__
        if (i + 4 >= count) return;
        // One line from further ahead, so that the page is known when the rest is asked for.
        __builtin_prefetch(spans_[std::min(i + 12, count - 1)].at);
        const Span later = spans_[i + 4];
        const size_t size = std::min<size_t>(later.size(), 1024);
        for (size_t offset = 0; offset < size; offset += 64) __builtin_prefetch(later.at + offset);
        __builtin_prefetch(later.at + size);
        asm volatile("");  // Or GCC finds that this function has no effect, and drops the call.
#endif
    }

    const size_t count;
    size_t bytes = 0;

private:
    const int64_t* starts_;
    std::vector<Span> spans_;
};

// Unlike a vector, it leaves new items unset, and can hand its memory to NumPy.
template <typename T>
class Growing {
public:
    Growing() = default;
    Growing(Growing&& other) noexcept
        : size(other.size), data_(std::exchange(other.data_, nullptr)), room_(other.room_) {}
    ~Growing() { std::free(data_); }

    // Room for `more` items after the last, which the caller fills and then adds to `size`.
    T* room_for(size_t more) {
        if (more > room_ - size) grow(more);
        return data_ + size;
    }

    void push(T value) {
        *room_for(1) = value;
        ++size;
    }

    const T* data() const { return data_; }

    // The caller frees the result, which is never null.
    T* release() {
        if (!data_ || room_ > size + size / 4 + 64) resize(std::max<size_t>(size, 1));
        room_ = size = 0;
        return std::exchange(data_, nullptr);
    }

    size_t size = 0;

private:
    void grow(size_t more) { resize(std::max(size + more, 2 * room_)); }

    void resize(size_t room) {
        void* moved = room > SIZE_MAX / sizeof(T) ? nullptr : std::realloc(data_, room * sizeof(T));
        if (!moved) throw std::bad_alloc();
        data_ = static_cast<T*>(moved);
        room_ = room;
    }

    T* data_ = nullptr;
    size_t room_ = 0;
};

}  // namespace tfrecord
