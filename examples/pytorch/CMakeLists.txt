# Builds the Python module that fused_attention.py imports. It needs an installed Flashtape, pybind11 and DLPack's
# header, but neither PyTorch's headers nor a CUDA compiler.
cmake_minimum_required(VERSION 3.25)
project(flashtape_attention LANGUAGES CXX)
find_package(flashtape 0.2 REQUIRED)
find_package(dlpack REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 REQUIRED)

Python_add_library(flashtape_attention MODULE module.cpp)
target_link_libraries(flashtape_attention PRIVATE flashtape::engine dlpack::dlpack pybind11::headers)
target_compile_options(flashtape_attention PRIVATE -Wall -Wextra -fvisibility=hidden)
