// The implicit QR algorithm on a tridiagonal matrix.
//
// A sweep is one chain of dependent operations, so a team's leader runs it alone and records the
// rotations. All lanes then apply them to the basis.
#pragma once

#include <cmath>

#include "workspace.cuh"

namespace mlfast {

constexpr int kMostSweepsPerRow = 30;  // LAPACK's limit; fewer than 3 are usual

// The last unconverged rows, and their Wilkinson shift. `last` is 0 if there are none.
template <typename T>
struct Block {
  int first, last;
  T shift;
};

// Zeroes the negligible couplings down to row `bottom`, and finds the block to work on.
template <typename Team, typename T, int N>
__device__ __forceinline__ Block<T> deflate(Team team, Workspace<T, N>& work, int bottom) {
  int first = 0, last = 0;
  team.each_pair(0, bottom, [&](int i, int next) {
    const T size = std::abs(work.diagonal[i]) + std::abs(work.diagonal[next]);
    if (std::abs(work.coupling[next]) > kEps<T> / 2 * size + kEps<T> * kEps<T>) {
      if (last != i) first = i;
      last = next;
    } else {
      work.coupling[next] = 0;
    }
  });
  if (last == 0) return {0, 0, 0};

  T above = 0, corner = 0, beside = 0;
  team.each_pair(last - 1, last, [&](int i, int next) {
    above = work.diagonal[i];
    corner = work.diagonal[next];
    beside = work.coupling[next];
  });
  const T half_gap = (above - corner) / 2;
  const T radius = std::sqrt(half_gap * half_gap + beside * beside);
  return {first, last, corner - beside * beside / (half_gap + (half_gap < 0 ? -radius : radius))};
}

// The rotation that takes (x, y) to (radius, 0).
template <typename T>
struct Rotation {
  T cosine, sine, radius;
};

template <typename T>
__device__ __forceinline__ Rotation<T> rotation(T x, T y) {
  const T square = x * x + y * y;
  // The hardware's approximation and a Newton step, in place of a root and two divisions.
  T inverse = rsqrt(square);
  inverse = std::fma(inverse / 2, std::fma(-square * inverse, inverse, T(1)), inverse);
  const bool turns = square > kNegligibleSquare<T>;  // a branch would lengthen the sweep's chain
  return {turns ? x * inverse : 1, turns ? y * inverse : 0, turns ? square * inverse : x};
}

// One QR step: chases a bulge from the block's first row to its last.
template <typename Team, typename T, int N>
__device__ __forceinline__ void sweep(Team team, Workspace<T, N>& work, Block<T> block) {
  Rotation<T> turn = {1, 1, 0};
  T pivot = 0, transfer = 0;
  team.at(block.first, [&](int i) { pivot = work.diagonal[i] - block.shift; });
  team.each_pair(block.first, block.last, [&](int i, int next) {
    const T entry = work.diagonal[i] - transfer, gap = work.diagonal[next] - entry;
    const T bulge = turn.sine * work.coupling[next], kept = turn.cosine * work.coupling[next];
    turn = rotation(pivot, bulge);
    work.cosine[i] = turn.cosine;
    work.sine[i] = turn.sine;
    if (i > block.first) work.coupling[i] = turn.radius;

    // The rotation moves `transfer` from one diagonal entry to the one above it.
    const T mixed = gap * turn.sine + 2 * turn.cosine * kept;
    transfer = turn.sine * mixed;
    work.diagonal[i] = entry + transfer;
    pivot = turn.cosine * mixed - kept;
  });
  team.at(block.last, [&](int i) {
    work.diagonal[i] -= transfer;
    work.coupling[i] = pivot;
  });
}

// Applies a sweep's rotations to the basis. Lanes own columns, and carry the row that moves down.
template <typename Team, typename T, int N>
__device__ __forceinline__ void rotate_basis(Team team, Workspace<T, N>& work, Block<T> block) {
  T carried[Team::kSlots] = {};
  team.at(block.first,
          [&](int i) { team.own(0, [&](int j, int slot) { carried[slot] = work.a[i][j]; }); });
  team.each_pair(block.first, block.last, [&](int i, int next) {
    const T cosine = work.cosine[i], sine = work.sine[i];
    team.own(0, [&](int j, int slot) {
      const T upper = carried[slot], lower = work.a[next][j];
      work.a[i][j] = cosine * upper + sine * lower;
      carried[slot] = cosine * lower - sine * upper;
    });
  });
  team.at(block.last,
          [&](int i) { team.own(0, [&](int j, int slot) { work.a[i][j] = carried[slot]; }); });
}

// Turns `diagonal` into the eigenvalues and, if wanted, the rows of `a` into the eigenvectors.
// Returns whether it converged. A team that has done so idles, and no other changes its result.
template <typename Team, typename T, int N>
__device__ __forceinline__ bool diagonalize(Team team, Workspace<T, N>& work, bool wants_vectors) {
  Block<T> block = {0, team.size() - 1, 0};
#pragma unroll 1
  for (int sweeps = 0; sweeps < kMostSweepsPerRow * team.size(); ++sweeps) {
    if (team.is_leader()) {
      block = deflate(team, work, block.last);
      if (block.last > 0) sweep(team, work, block);
    }
    block.first = team.from_leader(block.first);
    block.last = team.from_leader(block.last);
    team.sync();
    if (!team.any(block.last > 0)) break;
    if (wants_vectors) rotate_basis(team, work, block);
    team.sync();
  }
  return block.last == 0;
}

}  // namespace mlfast
