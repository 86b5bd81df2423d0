#pragma once

#include <nanobind/nanobind.h>

#include <optional>

// Releases the GIL unless the work takes only microseconds: getting it back can take far longer.
class ReleaseGilIf {
   public:
    explicit ReleaseGilIf(bool is_long) {
        if (is_long) released_.emplace();
    }

   private:
    std::optional<nanobind::gil_scoped_release> released_;
};
