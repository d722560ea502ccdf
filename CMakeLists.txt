cmake_minimum_required(VERSION 3.26)

include(cmake/find_nvcc.cmake)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
project(octile VERSION 0.1.0 LANGUAGES CXX CUDA)

option(OCTILE_PYTHON "Build the Python binding" OFF)
option(OCTILE_TESTS "Build the C++ tests and examples" OFF)
option(OCTILE_WATCHDOG "Trap when a barrier wait takes seconds (always on in Debug)" OFF)
option(OCTILE_SANITIZE "Build the host code and the CPU back end with ASan and UBSan" OFF)
set(OCTILE_KERNELS_FROM "" CACHE FILEPATH
    "Another build's liboctile.a, to take the GEMM kernels from instead of compiling them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/strict_nvcc.cmake --)

set(shards 4) # parts of the kernel table, compiled in parallel

find_package(CUDAToolkit 12.8 REQUIRED)
find_package(Threads REQUIRED)

# What code that sees the library's internals is compiled with. Floating-point operations are never
# fused behind our back, so that every kernel and the CPU round alike.
add_library(octile_internal INTERFACE)
target_include_directories(octile_internal INTERFACE include src)
target_include_directories(octile_internal SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(
  octile_internal INTERFACE OCTILE_VERSION="${PROJECT_VERSION}" OCTILE_SHARDS=${shards}
                            $<$<OR:$<CONFIG:Debug>,$<BOOL:${OCTILE_WATCHDOG}>>:OCTILE_WATCHDOG>)
target_compile_options(
  octile_internal
  INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi;-ffp-contract=off>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-fmad=false;-Xcompiler=-ffp-contract=off;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # g++ would clear and copy every view with `rep` instructions, whose start-up adds up to a good
  # part of a call's host time.
  target_compile_options(octile_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-mstringop-strategy=libcall>")
endif()
if(OCTILE_SANITIZE)
  set(sanitizers -fsanitize=address -fsanitize=undefined -fsanitize=float-cast-overflow -fno-sanitize-recover=all)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -D_GLIBCXX_ASSERTIONS")
  list(JOIN sanitizers "," for_nvcc)
  target_compile_options(octile_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>"
                                                   "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${for_nvcc}>")
  target_link_options(octile_internal INTERFACE ${sanitizers})
endif()

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cpp src/*.cu)
list(FILTER library_sources EXCLUDE REGEX "/src/(ffi/[^/]*|gemm/sm90/kernels\\.cu)$")
add_library(octile STATIC ${library_sources})
add_library(octile::octile ALIAS octile)
target_compile_features(octile PUBLIC cxx_std_20)
target_include_directories(octile PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# Another build's library comes later in the link, and so gives only what this one lacks.
target_link_libraries(octile PRIVATE $<BUILD_LOCAL_INTERFACE:octile_internal> ${OCTILE_KERNELS_FROM}
                                     CUDA::cudart_static Threads::Threads)
# Its products are exact, so fusing them changes only the speed.
set_source_files_properties(src/gemm/cpu/tile_product.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(NOT OCTILE_KERNELS_FROM)
  foreach(shard RANGE 1 ${shards})
    add_library(octile_gemm_${shard} OBJECT src/gemm/sm90/kernels.cu)
    math(EXPR index "${shard} - 1")
    target_compile_definitions(octile_gemm_${shard} PRIVATE OCTILE_SHARD=${index})
    target_link_libraries(octile_gemm_${shard} PRIVATE octile_internal)
    target_sources(octile PRIVATE $<TARGET_OBJECTS:octile_gemm_${shard}>)
  endforeach()
endif()

include(cmake/sources.cmake)
include(cmake/install.cmake)

if(OCTILE_PYTHON)
  find_package(Python COMPONENTS Interpreter REQUIRED)
  execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --includedir
                  OUTPUT_VARIABLE tvm_ffi_headers OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  # It links to nothing of tvm-ffi's: importing that package makes its symbols global.
  file(GLOB binding CONFIGURE_DEPENDS src/ffi/*.cpp)
  add_library(octile_python MODULE ${binding})
  target_include_directories(octile_python SYSTEM PRIVATE ${tvm_ffi_headers})
  target_link_libraries(octile_python PRIVATE octile octile_internal)
  target_link_options(octile_python PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(octile_python PROPERTIES CXX_VISIBILITY_PRESET hidden)
  install(TARGETS octile_python LIBRARY DESTINATION octile COMPONENT python)
  if(SKBUILD)
    # Lets an environment variable put Octile in DeepGEMM's place, in any process.
    install(FILES python/octile_deep_gemm.pth DESTINATION . COMPONENT python)
  endif()
endif()

if(OCTILE_TESTS)
  include(cmake/clang_cuda_flags.cmake)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
