// The batched symmetric eigensolver: a thread for each small matrix, and part of a warp for others.
#include "eigh.h"
#include "launch.cuh"
#include "solver/solve.cuh"

namespace mlfast {
namespace {

// The matrix must leave registers for enough warps to hide a sweep's latency.
template <typename T>
constexpr int kLargestForAThread = sizeof(T) == 4 ? 8 : 5;

// Few lanes waste little while their leader sweeps. But shared memory limits the matrices in
// flight, so large ones need more lanes to fill the multiprocessor.
template <int Capacity>
constexpr int kLanesFor = Capacity <= 16 ? 4 : 8;

// A team past the end of the batch must stay in step, so it solves the last matrix again.
template <typename Team, typename T, int N>
__device__ __forceinline__ void solve_member(Team team, Workspace<T, N>& work,
                                             const EighArguments<T>& arguments,
                                             std::int64_t member) {
  const std::int64_t source = member < arguments.batch ? member : arguments.batch - 1;
  const auto lower = [&](int row, int column) { return arguments.matrices(source, row, column); };
  solve(team, work, lower, arguments.vectors != nullptr, arguments.tie_in_eps);
}

template <typename Team, typename T, int N>
__device__ __forceinline__ void store_values(Team team, const Workspace<T, N>& work, T* values) {
  team.own(0, [&](int i, int) { values[work.position[i]] = work.diagonal[i]; });
}

template <typename Team, typename T, int N>
__device__ __forceinline__ void store_vectors(Team team, const Workspace<T, N>& work, T* vectors) {
  team.each(0, team.size(), [&](int i) {
    T* row = vectors + work.position[i] * team.size();
    team.own(0, [&](int j, int) { row[j] = work.a[i][j]; });
  });
}

// Lets each thread `fill` its `Count` results in shared memory, so that the warp's stores coalesce.
template <int Count, typename T, typename Fill>
__device__ __forceinline__ void store_together(T* results, int members, Fill fill) {
  __shared__ T staged[kWarp][Count | 1];
  fill(staged[threadIdx.x]);
  __syncwarp();
  for (unsigned index = threadIdx.x; index < members * unsigned{Count}; index += kWarp) {
    results[index] = staged[index / Count][index % Count];
  }
  __syncwarp();
}

template <typename T, int N>
__global__ void __launch_bounds__(kWarp) eigh_in_registers(EighArguments<T> arguments) {
  const Team<N, 1> team;
  const std::int64_t first = std::int64_t{blockIdx.x} * kWarp, left = arguments.batch - first;
  Workspace<T, N> work = {};
  solve_member(team, work, arguments, first + threadIdx.x);

  const int members = left < kWarp ? static_cast<int>(left) : kWarp;
  store_together<N>(arguments.values + first * N, members,
                    [&](T* staged) { store_values(team, work, staged); });
  if (arguments.vectors == nullptr) return;
  store_together<N * N>(arguments.vectors + first * N * N, members,
                        [&](T* staged) { store_vectors(team, work, staged); });
}

// Spaced by an odd multiple of a team's width, so that no two lanes of a warp meet in a bank.
template <typename T, int Capacity, int Lanes>
struct SpacedWorkspace {
  static constexpr int kPeriod = 2 * Lanes * sizeof(T);
  Workspace<T, Capacity> work;
  char spacing[kPeriod - (sizeof(work) + kPeriod / 2) % kPeriod];
};

template <typename T, int Capacity, int Lanes>
__global__ void __launch_bounds__(kWarp) eigh_in_shared_memory(EighArguments<T> arguments) {
  __shared__ SpacedWorkspace<T, Capacity, Lanes> workspaces[kWarp / Lanes];
  const int n = arguments.n;
  const Team<Capacity, Lanes> team(n);
  const std::int64_t member = std::int64_t{blockIdx.x} * team.kPerWarp + team.index_in_warp();
  Workspace<T, Capacity>& work = workspaces[team.index_in_warp()].work;
  solve_member(team, work, arguments, member);

  if (member >= arguments.batch) return;
  store_values(team, work, arguments.values + member * n);
  if (arguments.vectors != nullptr) store_vectors(team, work, arguments.vectors + member * n * n);
}

}  // namespace

template <typename T>
void eigh(const EighArguments<T>& arguments, cudaStream_t stream) {
  with_capacity<1, 2, 3, 4, 5, 6, 7, 8, 16, 24, 32>(arguments.n, [&](auto capacity) {
    constexpr int kCapacity = decltype(capacity)::value, kLanes = kLanesFor<kCapacity>;
    if constexpr (kCapacity <= kLargestForAThread<T>) {
      launch(eigh_in_registers<T, kCapacity>, arguments, kWarp, stream);
    } else {
      constexpr int kWholeSlots = (kCapacity + kLanes - 1) / kLanes * kLanes;
      launch(eigh_in_shared_memory<T, kWholeSlots, kLanes>, arguments, kWarp / kLanes, stream);
    }
  });
}

template void eigh(const EighArguments<float>&, cudaStream_t);
template void eigh(const EighArguments<double>&, cudaStream_t);

}  // namespace mlfast
