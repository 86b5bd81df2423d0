// A record is its length (8 bytes), the length's checksum (4), the payload, and its checksum (4).
#pragma once

#include <array>

#include "bytes.hpp"

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define FEEDLINE_CRC_INSTRUCTION
#endif

namespace tfrecord {

constexpr size_t kHeader = 12, kFooter = 4;

using CrcTables = std::array<std::array<uint32_t, 256>, 8>;

// Entry [k][b] is what byte b adds to a CRC-32C when k more bytes follow it.
constexpr CrcTables crc_tables() {
    CrcTables tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t crc = byte;
        for (auto& table : tables) {
            for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
            table[byte] = crc;
        }
    }
    return tables;
}

inline uint32_t crc_portable(Span data) {
    static constexpr CrcTables tables = crc_tables();
    uint32_t crc = ~0u;
    for (; data.size() >= 8; data.at += 8) {
        const uint64_t word = load<uint64_t>(data.at) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; ++i) crc ^= tables[7 - i][uint8_t(word >> (8 * i))];
    }
    for (; !data.empty(); ++data.at) crc = (crc >> 8) ^ tables[0][uint8_t(crc ^ *data.at)];
    return ~crc;
}

#ifdef FEEDLINE_CRC_INSTRUCTION
__attribute__((target("sse4.2"))) inline uint32_t crc_sse42(Span data) {
    uint64_t crc = ~0u;
    for (; data.size() >= 32; data.at += 32)
        for (int i = 0; i < 32; i += 8) crc = _mm_crc32_u64(crc, load<uint64_t>(data.at + i));
    for (; data.size() >= 8; data.at += 8) crc = _mm_crc32_u64(crc, load<uint64_t>(data.at));
    for (; !data.empty(); ++data.at) crc = _mm_crc32_u8(uint32_t(crc), *data.at);
    return ~uint32_t(crc);
}
#endif

inline uint32_t crc32c(Span data) {
#ifdef FEEDLINE_CRC_INSTRUCTION
    if (__builtin_cpu_supports("sse4.2")) return crc_sse42(data);
#endif
    return crc_portable(data);
}

// The CRC as files hold it: rotated and offset.
inline uint32_t checksum(Span data) {
    const uint32_t crc = crc32c(data);
    return ((crc >> 15) | (crc << 17)) + 0xA282EAD8u;
}

// Whether the four bytes after `data` are its checksum.
inline bool intact(Span data) { return checksum(data) == load<uint32_t>(data.end); }

enum class Stop : int { kNeedsMore = 0, kBadLength = 1, kTooLong = 2 };

struct Frames {
    Growing<int64_t> bounds;  // Where each whole record starts, and where the last one ends.
    Stop stop = Stop::kNeedsMore;
};

inline Frames find_records(Span buffer, uint64_t longest) {
    Frames frames;
    frames.bounds.push(0);
    for (Span rest = buffer; rest.size() >= kHeader;) {
        const uint64_t length = load<uint64_t>(rest.at), room = rest.size() - kHeader;
        if (!intact({rest.at, rest.at + 8})) frames.stop = Stop::kBadLength;
        else if (length > longest) frames.stop = Stop::kTooLong;
        if (frames.stop != Stop::kNeedsMore || length > room || room - length < kFooter) break;
        rest.at += kHeader + length + kFooter;
        frames.bounds.push(rest.at - buffer.at);
    }
    return frames;
}

}  // namespace tfrecord
