#pragma once

#include <utility>
#include <vector>

namespace mlfast {

// The (major, minor) version of the CUDA toolkit that built this extension.
std::pair<int, int> toolkit_version();

// The compute capabilities that it was built for: 80 for sm_80, and so on.
std::vector<int> architectures();

}  // namespace mlfast
