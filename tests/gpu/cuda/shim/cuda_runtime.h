// Stands in for CUDA's header, so that csrc/ compiles unchanged as C++ and runs on the host.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "warp.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

#define __CUDACC_VER_MAJOR__ 0
#define __CUDACC_VER_MINOR__ 0
#define __CUDA_ARCH_LIST__

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

#define threadIdx (dim3(shim::lane()))
#define blockIdx (dim3(shim::block()))

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

template <typename Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  if (config->gridDim.x == 0 || config->blockDim.x != shim::kLanes) {
    return cudaErrorInvalidConfiguration;
  }
  shim::run(config->gridDim.x, [&] { kernel(arguments); });
  return cudaSuccess;
}

inline void __syncwarp() { shim::barrier(); }

inline bool __any_sync(unsigned mask, bool holds) { return shim::vote(mask, holds); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = shim::kLanes) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shim::exchange(mask, bits, shim::lane() / width * width + source % width);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, shim::lane() ^ distance);
}

// A GPU's is an approximation. This one is always wrong, by as much as CUDA's manual allows.
template <typename T>
T rsqrt(T x) {
  const T above =
      std::nextafter(static_cast<T>(1 / std::sqrt(static_cast<long double>(x))), T(INFINITY));
  return sizeof(T) == 4 ? std::nextafter(above, T(INFINITY)) : above;
}
