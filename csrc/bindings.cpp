// Takes addresses, strides, sizes and a stream. Python checks the arguments and allocates.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "build_info.h"
#include "eigh.h"
#include "pca.h"

namespace mlfast {
namespace {

namespace py = pybind11;

using Address = std::uintptr_t;

template <int Rank>
using Strided = std::pair<Address, std::array<std::int64_t, Rank>>;

template <typename T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <typename T, int Rank>
View<T, Rank> view(const Strided<Rank>& tensor) {
  View<T, Rank> result = {pointer<T>(tensor.first), {}};
  std::copy(tensor.second.begin(), tensor.second.end(), result.strides);
  return result;
}

template <typename T>
void bind_kernels(py::module_ module) {
  using namespace py::literals;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;  // a launch waits if the queue is full

  module.def(
      "eigh",
      [](Strided<3> matrices, Address values, Address vectors, std::int64_t batch, int n,
         int tie_in_eps, Address stream) {
        eigh<T>(
            {view<T, 3>(matrices), pointer<T>(values), pointer<T>(vectors), batch, n, tie_in_eps},
            reinterpret_cast<cudaStream_t>(stream));
      },
      "matrices"_a, "values"_a, "vectors"_a, "batch"_a, "n"_a, "tie_in_eps"_a, "stream"_a,
      WithoutGil());

  module.def(
      "pca",
      [](Strided<3> x, Strided<2> shares, Strided<2> origins, Strided<1> divisors,
         Address components, Address variances, Address means, std::int64_t batch, int n, int d,
         int k, int tie_in_eps, Address stream) {
        pca<T>({view<T, 3>(x), view<T, 2>(shares), view<T, 2>(origins), view<T, 1>(divisors),
                pointer<T>(components), pointer<T>(variances), pointer<T>(means), batch, n, d, k,
                tie_in_eps},
               reinterpret_cast<cudaStream_t>(stream));
      },
      "x"_a, "shares"_a, "origins"_a, "divisors"_a, "components"_a, "variances"_a, "means"_a,
      "batch"_a, "n"_a, "d"_a, "k"_a, "tie_in_eps"_a, "stream"_a, WithoutGil());
}

}  // namespace
}  // namespace mlfast

PYBIND11_MODULE(_cuda, module) {
  module.def("toolkit_version", &mlfast::toolkit_version);
  module.def("architectures", &mlfast::architectures);
  module.def("load_error", &mlfast::load_error);
  mlfast::bind_kernels<float>(module.def_submodule("float32"));
  mlfast::bind_kernels<double>(module.def_submodule("float64"));
}
