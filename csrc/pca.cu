// Covariance and eigensolver in one kernel, for many short problems of a few features.
//
// A warp takes 32 problems. Groups of lanes read them together, and then each thread solves one.
#include "launch.cuh"
#include "pca.h"
#include "solver/solve.cuh"

namespace mlfast {
namespace {

using Readers = Group<8>;         // eight rows are whole 32-byte sectors for any number of features
constexpr int kRowsInFlight = 4;  // for each lane, to hide the latency of memory

template <typename T, int D>
struct Moments {
  T mean[D];
  T scatter[D][D];  // the lower triangle
};

// body(share, row - origin) for this lane's rows. One of share 0 counts as 0, whatever it holds.
template <int D, typename T, typename Body>
__device__ __forceinline__ void each_own_row(const PcaArguments<T>& arguments, std::int64_t problem,
                                             const T (&origin)[D], Body body) {
  for (int first = Readers::lane(); first < arguments.n; first += kRowsInFlight * Readers::kLanes) {
#pragma unroll
    for (int step = 0; step < kRowsInFlight; ++step) {
      const int row = first + step * Readers::kLanes;
      T share = row < arguments.n, shifted[D];
      if (row < arguments.n && arguments.shares.data) share = arguments.shares(problem, row);
      for (int i = 0; i < D; ++i) {
        shifted[i] = share == 0 ? 0 : arguments.x(problem, row, i) - origin[i];
      }
      body(share, shifted);
    }
  }
}

// Two passes, so that no digits cancel. The second finds the rows in cache.
template <int D, typename T>
__device__ __forceinline__ Moments<T, D> moments(const PcaArguments<T>& arguments,
                                                 std::int64_t problem) {
  T origin[D], offset[D] = {};
  for (int i = 0; i < D; ++i) origin[i] = arguments.origins(problem, i);
  each_own_row(arguments, problem, origin, [&](T share, const T* row) {
    for (int i = 0; i < D; ++i) offset[i] += share * row[i];
  });
  const T total_share = arguments.shares.data ? 1 : arguments.n;
  for (int i = 0; i < D; ++i) offset[i] = Readers::sum(offset[i]) / total_share;

  Moments<T, D> result = {};
  each_own_row(arguments, problem, origin, [&](T share, const T* row) {
    for (int i = 0; i < D; ++i) {
      const T weighted = share * (row[i] - offset[i]);
      for (int j = 0; j <= i; ++j) result.scatter[i][j] += weighted * (row[j] - offset[j]);
    }
  });
  for (int i = 0; i < D; ++i) {
    result.mean[i] = origin[i] + offset[i];
    for (int j = 0; j <= i; ++j) result.scatter[i][j] = Readers::sum(result.scatter[i][j]);
  }
  return result;
}

template <typename T, int D>
__global__ void __launch_bounds__(kWarp) pca_in_registers(PcaArguments<T> arguments) {
  const std::int64_t problem = std::int64_t{blockIdx.x} * kWarp + threadIdx.x;
  Moments<T, D> own = {};
#pragma unroll 1
  for (int turn = 0; turn < Readers::kLanes; ++turn) {
    // A group past the end of the batch must stay in step, so it reads the last problem again.
    const std::int64_t wanted = problem - Readers::lane() + turn;
    const auto read =
        moments<D>(arguments, wanted < arguments.batch ? wanted : arguments.batch - 1);
    if (turn == Readers::lane()) own = read;
  }
  if (problem >= arguments.batch) return;

  const Team<D, 1> team;
  const T divisor = arguments.divisors(problem);
  const auto covariance = [&](int row, int column) { return own.scatter[row][column] / divisor; };
  Workspace<T, D> work = {};
  solve(team, work, covariance, true, arguments.tie_in_eps);

  team.each(0, D, [&](int i) {
    arguments.means[problem * D + i] = own.mean[i];
    const int place = D - 1 - work.position[i];
    if (place >= arguments.k) return;
    const std::int64_t result = problem * arguments.k + place;
    arguments.variances[result] = work.diagonal[i];
    team.each(0, D, [&](int j) { arguments.components[result * D + j] = work.a[i][j]; });
  });
}

}  // namespace

template <typename T>
void pca(const PcaArguments<T>& arguments, cudaStream_t stream) {
  with_capacity<1, 2, 3, 4>(arguments.d, [&](auto d) {
    launch(pca_in_registers<T, decltype(d)::value>, arguments, kWarp, stream);
  });
}

template void pca(const PcaArguments<float>&, cudaStream_t);
template void pca(const PcaArguments<double>&, cudaStream_t);

}  // namespace mlfast
