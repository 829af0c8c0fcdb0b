#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "build_info.h"

PYBIND11_MODULE(_cuda, module) {
  module.def("toolkit_version", &mlfast::toolkit_version);
  module.def("architectures", &mlfast::architectures);
}
