// Runs one kernel in a program of its own, as the sanitizers need.
//
//   driver eigh|eigvalsh|pca float32|float64 TIE_IN_EPS SIZE... < inputs > outputs
//   driver race|overflow|divergence
//
// Tensors are raw and contiguous, each in its own allocation. The second form plants a fault.
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "eigh.h"
#include "pca.h"

namespace {

template <typename T>
std::vector<T> read(std::size_t count) {
  std::vector<T> tensor(count);
  if (std::fread(tensor.data(), sizeof(T), count, stdin) != count) {
    throw std::runtime_error("the input is too short");
  }
  return tensor;
}

template <typename... Tensors>
void write(const Tensors&... tensors) {
  ((tensors.empty() || std::fwrite(tensors.data(), sizeof tensors[0], tensors.size(), stdout)),
   ...);
}

template <typename T>
void run_eigh(int tie_in_eps, int batch, int n, bool wants_vectors) {
  const auto matrices = read<T>(batch * n * n);
  std::vector<T> values(batch * n), vectors(wants_vectors ? matrices.size() : 0);
  mlfast::eigh<T>({{matrices.data(), {n * n, n, 1}},
                   values.data(),
                   wants_vectors ? vectors.data() : nullptr,
                   batch,
                   n,
                   tie_in_eps},
                  nullptr);
  write(values, vectors);
}

template <typename T>
void run_pca(int tie_in_eps, int batch, int n, int d, int k) {
  const auto x = read<T>(batch * n * d), shares = read<T>(batch * n);
  const auto origins = read<T>(batch * d), divisors = read<T>(batch);
  std::vector<T> components(batch * k * d), variances(batch * k), means(batch * d);
  mlfast::pca<T>({{x.data(), {n * d, d, 1}},
                  {shares.data(), {n, 1}},
                  {origins.data(), {d, 1}},
                  {divisors.data(), {1}},
                  components.data(),
                  variances.data(),
                  means.data(),
                  batch,
                  n,
                  d,
                  k,
                  tie_in_eps},
                 nullptr);
  write(components, variances, means);
}

template <typename T>
void run(const std::string& kernel, const std::vector<int>& numbers) {
  if (kernel == "pca") {
    run_pca<T>(numbers.at(0), numbers.at(1), numbers.at(2), numbers.at(3), numbers.at(4));
  } else {
    run_eigh<T>(numbers.at(0), numbers.at(1), numbers.at(2), kernel == "eigh");
  }
}

void plant(const std::string& fault) {
  std::vector<int> out(shim::kLanes);
  shim::run(1, [&] {
    __shared__ int shared[shim::kLanes];
    const int lane = threadIdx.x;
    shared[lane] = lane;
    const int neighbour = __shfl_xor_sync(~0u, lane, 1);
    if (fault == "divergence" ? lane > 0 : fault != "race") __syncwarp();
    out[lane + (fault == "overflow")] = shared[neighbour];
  });
}

}  // namespace

int main(int count, char** words) {
  std::vector<int> numbers;
  for (int i = 3; i < count; ++i) numbers.push_back(std::stoi(words[i]));
  if (count == 2) {
    plant(words[1]);
  } else if (words[2] == std::string("float32")) {
    run<float>(words[1], numbers);
  } else {
    run<double>(words[1], numbers);
  }
}
