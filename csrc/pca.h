#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "view.h"

namespace mlfast {

template <typename T>
struct PcaArguments {
  View<T, 3> x;         // (batch, n, d)
  View<T, 2> shares;    // (batch, n): weights that sum to 1; null for equal ones
  View<T, 2> origins;   // (batch, d): a row that counts, which is subtracted first
  View<T, 1> divisors;  // (batch): what turns a scatter matrix into a covariance
  T* components;        // (batch, k, d)
  T* variances;         // (batch, k), descending
  T* means;             // (batch, d)
  std::int64_t batch;
  int n;
  int d;  // at most 4
  int k;
  int tie_in_eps;  // of the rule for a component's sign
};

template <typename T>
void pca(const PcaArguments<T>& arguments, cudaStream_t stream);

}  // namespace mlfast
