#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace mlfast {

// A tensor that a kernel reads, with any strides.
template <typename T, int Rank>
struct View {
  const T* data;
  std::int64_t strides[Rank];

  template <typename... Index>
  __device__ T operator()(Index... index) const {
    static_assert(sizeof...(index) == Rank);
    std::int64_t offset = 0;
    int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data[offset];
  }
};

}  // namespace mlfast
