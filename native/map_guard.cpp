// Keeps a process alive when a file is cut, or its disk fails, while a map of it is read.
//
// The system then sends SIGBUS. For a guarded map, the handler notes the fault and puts zeros in
// the map's place, so that the copy ends. The caller asks for the note before it uses the result.
#include "bindings.hpp"

#ifdef _WIN32

void bind_map_guard(nb::module_&) {}  // Windows lets nobody cut a mapped file.

#else

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace {

constexpr size_t kSlots = 1 << 16;  // As many maps as Linux allows a process.

// The handler takes no lock. It trusts `size` only where `start` is set before and after.
struct Slot {
    std::atomic<uintptr_t> start;
    std::atomic<size_t> size;
    std::atomic<bool> faulted;
};

Slot slots[kSlots];
std::atomic<size_t> used;
std::vector<size_t> free_slots;  // The GIL protects it.
struct sigaction earlier;
std::atomic<bool> has_passed_on;

bool replace_with_zeros(uintptr_t address) {
    for (size_t i = 0; i < used; ++i) {
        const uintptr_t start = slots[i].start;
        const size_t size = slots[i].size;
        if (!start || address - start >= size || slots[i].start != start) continue;
        slots[i].faulted = true;
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        return mmap(reinterpret_cast<void*>(start), size, PROT_READ, flags, -1, 0) != MAP_FAILED;
    }
    return false;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
    const int saved_errno = errno;
    const bool is_fault = info->si_code > 0;  // Otherwise a process sent it.
    const bool is_ours = is_fault && replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr));
    errno = saved_errno;
    if (is_ours) return;
    // The earlier handler may have had ours before it, and would pass the signal back for ever.
    const bool is_back = has_passed_on.exchange(true);
    if (is_back || (!(earlier.sa_flags & SA_SIGINFO) && earlier.sa_handler == SIG_DFL)) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (earlier.sa_flags & SA_SIGINFO) {
        earlier.sa_sigaction(number, info, context);
    } else if (earlier.sa_handler != SIG_IGN) {
        earlier.sa_handler(number);
    }
}

// Frameworks and faulthandler put theirs in front when they start, so this is done at each use.
void install() {
    struct sigaction action = {};
    sigaction(SIGBUS, nullptr, &action);
    if ((action.sa_flags & SA_SIGINFO) && action.sa_sigaction == on_bus_error) return;
    earlier = action;
    action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigemptyset(&action.sa_mask);
    sigaction(SIGBUS, &action, nullptr);
}

Slot& slot_at(size_t number) {
    if (number >= used) throw std::out_of_range("no such guard");
    return slots[number];
}

size_t guard_map(uintptr_t start, size_t size) {
    install();
    if (free_slots.empty()) {
        if (used == kSlots) throw std::bad_alloc();
        free_slots.push_back(used++);
    }
    const size_t number = free_slots.back();
    free_slots.pop_back();
    slots[number].faulted = false;
    slots[number].size = size;
    slots[number].start = start;
    return number;
}

void release_guard(size_t number) {
    if (slot_at(number).start.exchange(0)) free_slots.push_back(number);
}

bool has_faulted(size_t number) {
    install();
    return slot_at(number).faulted;
}

}  // namespace

void bind_map_guard(nb::module_& module) {
    module.def("guard_map", &guard_map, nb::arg("start"), nb::arg("size"));
    module.def("release_guard", &release_guard, nb::arg("number"));
    module.def("has_faulted", &has_faulted, nb::arg("number"));
}

#endif
