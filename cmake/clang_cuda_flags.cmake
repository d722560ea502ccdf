# clang-tidy cannot read nvcc's command lines, so the .cu files get flags of their own, for
# `clang-tidy -p build/clang_cuda`. A single shard instantiates every kernel.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE cuda_includes)
cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda_root)
set(intrinsics ${PROJECT_BINARY_DIR}/clang_cuda/intrinsics.h) # of nvcc's, which clang lacks
file(WRITE ${intrinsics} "__device__ void __stcs(uint4*, uint4);\n")
string(
  JOIN "\n" flags
  -xcuda -std=c++20 --cuda-device-only --cuda-gpu-arch=sm_90a --cuda-path=${cuda_root} -nocudalib
  -Wno-unknown-cuda-version ${cuda_includes} -I${PROJECT_SOURCE_DIR}/include
  -I${PROJECT_SOURCE_DIR}/src -DOCTILE_SHARDS=1 -DOCTILE_SHARD=0 -include${intrinsics}
  -D_CG_HAS_CLUSTER_GROUP) # cooperative_groups.h would define this only for nvcc
file(WRITE ${PROJECT_BINARY_DIR}/clang_cuda/compile_flags.txt "${flags}\n")
