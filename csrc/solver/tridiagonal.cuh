// Householder reduction A = Qᵀ T Q, for A scaled to near 1.
#pragma once

#include <cmath>

#include "workspace.cuh"

namespace mlfast {

// With v = (1, scale * the rest of x), (I - tau v vᵀ) x = (beta, 0, ..., 0).
template <typename T>
struct Reflector {
  T tau, beta, scale;
};

// For x with first entry `head`, and squares of the rest that sum to `tail`.
template <typename T>
__device__ __forceinline__ Reflector<T> reflector(T head, T tail) {
  if (tail <= kNegligibleSquare<T>) return {0, head, 0};
  const T norm = std::sqrt(head * head + tail);
  const T beta = head < 0 ? norm : -norm;
  return {(beta - head) / beta, beta, 1 / (head - beta)};
}

// A = H A H below and right of row k, which holds v. Lanes own columns.
template <typename Team, typename T, int N>
__device__ __forceinline__ void reflect_both_sides(Team team, Workspace<T, N>& work, int k, T tau) {
  T v[Team::kSlots] = {}, w[Team::kSlots] = {};
  team.each(k + 1, team.size(), [&](int i) {
    const T v_i = work.a[k][i];
    team.own(k + 1, [&](int j, int slot) { w[slot] += v_i * work.a[i][j]; });
  });

  T quadratic_form = 0;
  team.own(k + 1, [&](int j, int slot) {
    v[slot] = work.a[k][j];
    quadratic_form += v[slot] * w[slot];
  });
  const T along_v = tau / 2 * team.sum(quadratic_form);
  team.own(k + 1, [&](int j, int slot) {
    work.update[j] = w[slot] = tau * (w[slot] - along_v * v[slot]);
  });
  team.sync();

  team.each(k + 1, team.size(), [&](int i) {
    const T v_i = work.a[k][i], w_i = work.update[i];
    team.own(k + 1,
             [&](int j, int slot) { work.a[i][j] = work.a[i][j] - v_i * w[slot] - w_i * v[slot]; });
  });
  team.sync();
}

// Finds T's `diagonal` and `coupling`. Reflector k is left in row k, right of the diagonal.
template <typename Team, typename T, int N>
__device__ __forceinline__ void tridiagonalize(Team team, Workspace<T, N>& work) {
  team.each_pair(0, team.size() - 1, [&](int k, int next) {
    T tail = 0;
    team.own(next + 1, [&](int j, int) { tail += work.a[k][j] * work.a[k][j]; });
    const Reflector<T> h = reflector(work.a[k][next], team.sum(tail));
    team.sync();
    team.own(next, [&](int j, int) { work.a[k][j] = j == next ? 1 : work.a[k][j] * h.scale; });
    if (team.is_leader()) {
      work.tau[k] = h.tau;
      work.coupling[next] = h.beta;
    }
    team.sync();
    reflect_both_sides(team, work, k, h.tau);
  });
  team.own(0, [&](int i, int) { work.diagonal[i] = work.a[i][i]; });
  team.sync();
}

// Replaces the reflectors with Q, which grows from the bottom right corner. Lanes own rows.
template <typename Team, typename T, int N>
__device__ __forceinline__ void form_basis(Team team, Workspace<T, N>& work) {
  const int n = team.size();
  team.each(0, n, [&](int step) {
    const int k = n - 1 - step;
    if (k + 2 < n) {
      T along_v[Team::kSlots] = {};
      team.each(k + 1, n, [&](int j) {
        const T v_j = work.a[k][j];
        team.own(k + 1, [&](int i, int slot) { along_v[slot] += work.a[i][j] * v_j; });
      });
      team.own(k + 1, [&](int, int slot) { along_v[slot] *= work.tau[k]; });
      team.each(k + 1, n, [&](int j) {
        const T v_j = work.a[k][j];
        team.own(k + 1, [&](int i, int slot) { work.a[i][j] -= along_v[slot] * v_j; });
      });
      team.sync();
    }
    team.own(k, [&](int j, int) { work.a[k][j] = work.a[j][k] = j == k; });
    team.sync();
  });
}

}  // namespace mlfast
