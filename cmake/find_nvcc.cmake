# Chooses the CUDA compiler: the one that was asked for, or else the machine's if it is new enough,
# or else the one in NVIDIA's wheels, which pyproject.toml installs.
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  return()
endif()

function(require_cuda_13 accepted nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
  if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 13)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(
  nvcc_path nvcc
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
  PATH_SUFFIXES bin
  VALIDATOR require_cuda_13 NO_CACHE)

if(NOT nvcc_path)
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia.cu13; print(*nvidia.cu13.__path__, sep=';')"
    OUTPUT_VARIABLE wheel_roots OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_program(nvcc_path nvcc PATHS ${wheel_roots} PATH_SUFFIXES bin NO_DEFAULT_PATH NO_CACHE)
  if(NOT nvcc_path)
    message(FATAL_ERROR "Octile needs nvcc 13.0 or later. Put one on PATH, or run\n"
                        "  pip install 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'")
  endif()

  # The wheels keep their libraries in lib, not lib64, and have no unversioned libcudart.so.
  cmake_path(SET libraries NORMALIZE "${nvcc_path}/../../lib")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${libraries}\"")
  set(CUDA_CUDART "${libraries}/libcudart.so.13" CACHE FILEPATH "The shared CUDA runtime")
endif()

set(CMAKE_CUDA_COMPILER "${nvcc_path}" CACHE FILEPATH "The CUDA compiler")
