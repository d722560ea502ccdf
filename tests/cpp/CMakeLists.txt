# The machine's own GoogleTest, or else Debian's copy of its source.
include(FetchContent)
FetchContent_Declare(
  GTest
  URL https://deb.debian.org/debian/pool/main/g/googletest/googletest_1.16.0.orig.tar.gz
  URL_HASH SHA256=2f54382b5d13d6cd0be2afc524f1e510d37f8ba78c2d439c5bea64ef37e30d01
  FIND_PACKAGE_ARGS CONFIG)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)

add_executable(
  octile_tests
  bounded_cache_test.cpp
  dependent_launch_test.cpp
  flat_groups_test.cpp
  fused_test.cpp
  gemm_test.cpp
  gpu_test.cpp
  grouped_test.cpp
  list_test.cpp
  moe_test.cpp
  overlap_test.cpp
  padded_blocks_test.cpp
  planner_test.cpp
  quantize_test.cpp
  router_test.cpp
  scheduler_test.cpp
  tuning_table_test.cpp
  support/late_copy.cu
  support/main.cpp
  support/oracle.cpp
  support/tensor.cpp
  support/workload.cpp)
target_link_libraries(octile_tests PRIVATE octile octile_internal GTest::gtest)
# The tests take longer to optimize than to run.
target_compile_options(octile_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
# So that the binary can be copied to a machine with a GPU.
target_link_options(octile_tests PRIVATE -static-libgcc -static-libstdc++)

include(GoogleTest)
gtest_discover_tests(octile_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

add_subdirectory(strict_nvcc)

# The example is built as a user would build it: a project of its own, against an installed tree.
set(prefix ${PROJECT_BINARY_DIR}/installed)
add_test(NAME Package.Installs
         COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp --prefix ${prefix})
add_test(
  NAME Package.ExampleBuildsAndRuns
  COMMAND
    ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp
    ${PROJECT_BINARY_DIR}/example --build-generator ${CMAKE_GENERATOR} --build-makeprogram
    ${CMAKE_MAKE_PROGRAM} --build-options -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH=${prefix}
    -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/.. -DCUDA_CUDART=${CUDA_CUDART} --test-command
    quantized_gemm)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.ExampleBuildsAndRuns PROPERTIES FIXTURES_REQUIRED installed TIMEOUT 300)
