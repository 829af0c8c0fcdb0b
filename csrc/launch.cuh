// Checked launches, and the step from a size known at run time to a kernel compiled for it.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "team.cuh"

namespace mlfast {

// A block is one warp. Warps share nothing, so none waits for another's slowest matrix.
template <typename Arguments>
void launch(void (*kernel)(Arguments), const Arguments& arguments, int problems_per_warp,
            cudaStream_t stream) {
  const std::int64_t blocks = (arguments.batch + problems_per_warp - 1) / problems_per_warp;
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::length_error("the batch is too long for one launch");
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kWarp);
  config.stream = stream;
  if (const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments)) {
    throw std::runtime_error(std::string("a CUDA launch failed: ") + cudaGetErrorString(error));
  }
}

// Calls `function` with the first of `Capacities` that holds `size`, as a compile-time constant.
template <int... Capacities, typename Function>
void with_capacity(int size, Function function) {
  const auto attempt = [&](auto capacity) {
    if (size <= capacity) function(capacity);
    return size <= capacity;
  };
  if (size < 1 || !(attempt(std::integral_constant<int, Capacities>()) || ...)) {
    throw std::invalid_argument("there is no kernel for size " + std::to_string(size));
  }
}

}  // namespace mlfast
