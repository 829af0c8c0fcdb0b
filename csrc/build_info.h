#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace mlfast {

// The (major, minor) version of the CUDA toolkit that built this extension.
std::pair<int, int> toolkit_version();

// The compute capabilities that it was built for: 80 for sm_80, and so on.
std::vector<int> architectures();

// Why its kernels cannot run on the current device, if they cannot: a driver or GPU too old for it.
std::optional<std::string> load_error();

}  // namespace mlfast
