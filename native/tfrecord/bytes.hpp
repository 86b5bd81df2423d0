// Views of bytes, and an array that grows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <utility>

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

// Parts of one buffer. Making them checks that each lies inside it, with `trailer` bytes after it.
class Spans {
public:
    Spans(Span buffer, const int64_t* starts, const int64_t* sizes, size_t count, size_t trailer)
        : buffer(buffer), count(count), starts_(starts), sizes_(sizes) {
        const uint64_t room = buffer.size();
        for (size_t i = 0; i < count; ++i) {
            const uint64_t start = uint64_t(starts[i]), size = uint64_t(sizes[i]);
            if (start > room || size > room - start || trailer > room - start - size)
                throw std::out_of_range("a span lies outside the buffer");
        }
    }

    Span operator[](size_t i) const {
        return {buffer.at + starts_[i], buffer.at + starts_[i] + sizes_[i]};
    }

    // Shuffled records miss the cache, so they are requested well before they are read.
    void prefetch_after(size_t i) const {
#ifdef __GNUC__
        if (i + 4 >= count) return;
        const Span later = (*this)[i + 4];
        const size_t size = std::min<size_t>(later.size(), 1024);
        for (size_t offset = 0; offset < size; offset += 64) __builtin_prefetch(later.at + offset);
        __builtin_prefetch(later.at + size);
#endif
    }

    const Span buffer;
    const size_t count;

private:
    const int64_t* starts_;
    const int64_t* sizes_;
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
