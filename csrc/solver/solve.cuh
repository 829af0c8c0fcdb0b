// The eigensolver: the CPU kernel's algorithm and conventions, for a team of any size.
#pragma once

#include <cmath>
#include <limits>

#include "qr.cuh"
#include "tridiagonal.cuh"
#include "workspace.cuh"

namespace mlfast {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();

// Scales the matrix to near 1 by a power of two, and returns the factor that undoes that.
// One that is not finite becomes 0, and its factor is NaN.
template <typename Team, typename T, int N>
__device__ __forceinline__ T normalize(Team team, Workspace<T, N>& work) {
  T peak = 0;
  team.each(0, team.size(), [&](int i) {
    team.own(0, [&](int j, int) {
      peak = std::fmax(peak, std::fmin(std::abs(work.a[i][j]), kInfinity<T>));  // NaN gives Inf
    });
  });
  peak = team.maximum(peak);
  const bool is_finite = peak < kInfinity<T>;

  constexpr T kSmallest = kNegligibleSquare<T> * kEps<T>;  // both factors must be normal numbers
  const int exponent = std::ilogb(std::fmin(std::fmax(peak, kSmallest), 1 / kSmallest));
  const T scale = std::ldexp(T(1), -exponent);
  team.each(0, team.size(), [&](int i) {
    team.own(0, [&](int j, int) { work.a[i][j] = is_finite ? work.a[i][j] * scale : 0; });
  });
  team.sync();
  return is_finite ? std::ldexp(T(1), exponent) : kNan<T>;
}

// Finds the positions of a stable sort. They are a permutation, because no value is NaN yet.
template <typename Team, typename T, int N>
__device__ __forceinline__ void rank(Team team, Workspace<T, N>& work) {
  team.own(0, [&](int i, int) {
    const T value = work.diagonal[i];
    int position = 0;
    team.each(0, team.size(), [&](int other) {
      position += other < i ? work.diagonal[other] <= value : work.diagonal[other] < value;
    });
    work.position[i] = position;
  });
  team.sync();
}

// The sign of the first entry of row i that has the largest magnitude, or ties with it.
template <typename Team, typename T, int N>
__device__ __forceinline__ T leading_sign(Team team, Workspace<T, N>& work, int i, int tie_in_eps) {
  T peak = 0, leader = 0;
  team.each(0, team.size(), [&](int j) { peak = std::fmax(peak, std::abs(work.a[i][j])); });
  const T tied = peak * (1 - tie_in_eps * kEps<T>);
  team.each(0, team.size(), [&](int j) {
    if (leader == 0 && std::abs(work.a[i][j]) >= tied) leader = work.a[i][j];
  });
  return leader < 0 ? -1 : 1;
}

// Solves the matrix whose lower triangle is lower(row, column).
//
// Leaves eigenvalue i in `diagonal[i]`, its vector in `a[i]` and its place in `position[i]`. A
// matrix that is not finite, or that does not converge, gets NaN.
template <typename Team, typename T, int N, typename Lower>
__device__ __forceinline__ void solve(Team team, Workspace<T, N>& work, Lower lower,
                                      bool wants_vectors, int tie_in_eps) {
  team.each(0, team.size(), [&](int i) {
    team.own(0, [&](int j, int) { work.a[i][j] = lower(i < j ? j : i, i < j ? i : j); });
  });
  const T scale = normalize(team, work);
  tridiagonalize(team, work);
  if (wants_vectors) form_basis(team, work);
  const bool is_solved = diagonalize(team, work, wants_vectors) && !std::isnan(scale);
  rank(team, work);

  team.own(0, [&](int i, int) {
    work.diagonal[i] *= is_solved ? scale : kNan<T>;
    if (!wants_vectors) return;
    const T sign = is_solved ? leading_sign(team, work, i, tie_in_eps) : kNan<T>;
    team.each(0, team.size(), [&](int j) { work.a[i][j] *= sign; });
  });
  team.sync();
}

}  // namespace mlfast
