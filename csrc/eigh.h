#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "view.h"

namespace mlfast {

template <typename T>
struct EighArguments {
  View<T, 3> matrices;  // (batch, n, n), of which the lower triangles are read
  T* values;            // (batch, n), ascending
  T* vectors;           // (batch, n, n), in rows; null if they are not wanted
  std::int64_t batch;
  int n;           // at most 32
  int tie_in_eps;  // of the rule for a vector's sign
};

template <typename T>
void eigh(const EighArguments<T>& arguments, cudaStream_t stream);

}  // namespace mlfast
