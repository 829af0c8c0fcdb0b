cmake_minimum_required(VERSION 3.24)
project(mlfast LANGUAGES NONE)

option(MLFAST_CUDA "Build the CUDA extension if nvcc is found" ON)

if(MLFAST_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT MLFAST_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Installing mlfast without its CUDA extension, which needs nvcc on PATH")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES all-major)
endif()
enable_language(CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "Installing mlfast without its CUDA extension, which needs nvcc 12 or later")
  return()
endif()

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

# No torch header is included, so one build serves every torch version.
pybind11_add_module(_cuda NO_EXTRAS csrc/bindings.cpp csrc/build_info.cu csrc/eigh.cu csrc/pca.cu)
target_include_directories(_cuda PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_features(_cuda PRIVATE cxx_std_17 cuda_std_17)
# Architectures compile side by side.
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
install(TARGETS _cuda DESTINATION mlfast)
