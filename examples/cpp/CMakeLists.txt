# With Octile installed under PREFIX:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && build/quantized_gemm
cmake_minimum_required(VERSION 3.26)
project(octile_example LANGUAGES CXX)

find_package(octile 0.1 REQUIRED)

add_executable(quantized_gemm quantized_gemm.cpp)
target_link_libraries(quantized_gemm PRIVATE octile::octile CUDA::cudart_static)
