#pragma once

#include <limits>

namespace mlfast {

template <typename T>
constexpr T kEps = std::numeric_limits<T>::epsilon();

// Sums of squares below this have lost digits to underflow. Beside 1, they count as 0.
template <typename T>
constexpr T kNegligibleSquare = std::numeric_limits<T>::min() / kEps<T>;

// All that one matrix needs: in registers for a team of one, and else in shared memory.
template <typename T, int Capacity>
struct Workspace {
  // The matrix, and later its eigenvectors in rows. An odd pitch spreads a column over the banks.
  T a[Capacity][Capacity | 1];
  T diagonal[Capacity];
  T coupling[Capacity];  // [i] is between rows i - 1 and i
  T tau[Capacity];       // of each reflector
  T update[Capacity];    // w in A -= v wᵀ + w vᵀ
  T cosine[Capacity];    // [i] and sine[i] rotate rows i and i + 1
  T sine[Capacity];
  int position[Capacity];  // of each eigenpair in ascending order
};

}  // namespace mlfast
