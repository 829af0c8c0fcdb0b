// The threads that work on one problem.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace mlfast {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

// `Lanes` neighbours in a warp. The whole warp must make each call, which keeps its groups in step.
template <int Lanes>
struct Group {
  static constexpr int kLanes = Lanes;
  static constexpr int kPerWarp = kWarp / Lanes;

  __device__ static int lane() { return threadIdx.x % Lanes; }
  __device__ static int index_in_warp() { return threadIdx.x / Lanes; }
  __device__ static bool is_leader() { return lane() == 0; }

  __device__ static void sync() {
    if constexpr (Lanes > 1) __syncwarp();
  }

  // Whether this group, or one that it is in step with, says so.
  __device__ static bool any(bool holds) {
    if constexpr (Lanes > 1) holds = __any_sync(kWholeWarp, holds);
    return holds;
  }

  __device__ static int from_leader(int value) {
    if constexpr (Lanes > 1) value = __shfl_sync(kWholeWarp, value, 0, Lanes);
    return value;
  }

  template <typename T>
  __device__ static T sum(T value) {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  template <typename T>
  __device__ static T maximum(T value) {
    return reduce(value, [](T a, T b) { return std::fmax(a, b); });
  }

 private:
  // A butterfly, after which every lane holds the same bits.
  template <typename T, typename Combine>
  __device__ static T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
    return value;
  }
};

// A group that solves one matrix of up to `Capacity` rows.
//
// A team of one keeps its matrix in registers, which only constants can index. So its matrix fills
// the capacity, and its loops are unrolled over all of it, with the bounds as conditions.
template <int Capacity, int Lanes>
class Team : public Group<Lanes> {
 public:
  static constexpr int kCapacity = Capacity;
  static constexpr int kSlots = Capacity / Lanes;  // rows or columns that a lane owns
  static_assert(Capacity % Lanes == 0);

  __device__ explicit Team(int size = Capacity) : size_(size) {}

  __device__ int size() const { return Lanes == 1 ? Capacity : size_; }

  // body(i) for i from `begin` up to `end`, on every lane that calls it.
  template <int Limit = Capacity, typename Body>
  __device__ __forceinline__ void each(int begin, int end, Body body) const {
    if constexpr (Lanes == 1) {
#pragma unroll
      for (int i = 0; i < Limit; ++i) {
        if (begin <= i && i < end) body(i);
      }
    } else {
#pragma unroll 2  // more would only crowd the instruction cache
      for (int i = begin; i < end; ++i) body(i);
    }
  }

  // body(i, i + 1) for the neighbours among `first`, ..., `last`.
  template <typename Body>
  __device__ __forceinline__ void each_pair(int first, int last, Body body) const {
    each<Capacity - 1>(first, last, [&](int i) { body(i, i + 1); });
  }

  // body(index), in a form that may index registers.
  template <typename Body>
  __device__ __forceinline__ void at(int index, Body body) const {
    each(index, index + 1, body);
  }

  // body(i, slot) for this lane's share of the indices from `begin` on. Slots index registers.
  template <typename Body>
  __device__ __forceinline__ void own(int begin, Body body) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int i = slot * Lanes + this->lane();
      if (begin <= i && i < size()) body(i, slot);
    }
  }

 private:
  int size_;
};

}  // namespace mlfast
