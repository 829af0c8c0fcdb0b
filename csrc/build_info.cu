#include <cuda_runtime.h>

#include "build_info.h"

namespace mlfast {
namespace {

__global__ void probe() {}

}  // namespace

std::pair<int, int> toolkit_version() { return {__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__}; }

std::vector<int> architectures() {
  std::vector<int> list = {__CUDA_ARCH_LIST__};
  for (int& architecture : list) architecture /= 10;
  return list;
}

std::optional<std::string> load_error() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  if (error == cudaSuccess) return std::nullopt;
  return cudaGetErrorString(error);
}

}  // namespace mlfast
