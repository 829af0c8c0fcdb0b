#include "build_info.h"

namespace mlfast {

std::pair<int, int> toolkit_version() { return {__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__}; }

std::vector<int> architectures() {
  std::vector<int> list = {__CUDA_ARCH_LIST__};
  for (int& architecture : list) architecture /= 10;
  return list;
}

}  // namespace mlfast
