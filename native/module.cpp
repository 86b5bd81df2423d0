#include "bindings.hpp"

NB_MODULE(_native, module) {
    bind_gather(module);
    bind_map_guard(module);
    bind_pad(module);
    bind_permute(module);
    bind_resample(module);
    bind_rows(module);
    bind_shift(module);
    bind_text(module);
    bind_tfrecord(module);
}
