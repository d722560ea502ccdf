// The wgmma instruction itself, once for each width. PTX wants every accumulator register spelled
// out, which only the preprocessor can do.
#pragma once

#include "octile/dtype.h"
#include "sm90/warp.cuh"

namespace octile::detail {

/// `d = left * right.T + (add ? d : 0)`, over 64 x kWidth outputs and 32 bytes of K.
template <int kWidth, DType kOperands>
OCTILE_DEVICE void wgmma(float (&d)[kWidth / 2], uint64_t left, uint64_t right, int add);

// clang-format off
#define OCTILE_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define OCTILE_NAMES_32 OCTILE_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define OCTILE_NAMES_48 OCTILE_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define OCTILE_NAMES_64 OCTILE_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define OCTILE_NAMES_80 OCTILE_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define OCTILE_NAMES_96 OCTILE_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define OCTILE_NAMES_112 OCTILE_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define OCTILE_NAMES_128 OCTILE_NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define OCTILE_NAMES_144 OCTILE_NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define OCTILE_NAMES_160 OCTILE_NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define OCTILE_NAMES_176 OCTILE_NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define OCTILE_NAMES_192 OCTILE_NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"

#define OCTILE_EIGHT(i) \
  "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
  "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define OCTILE_VALUES_16 OCTILE_EIGHT(0)
#define OCTILE_VALUES_32 OCTILE_VALUES_16, OCTILE_EIGHT(8)
#define OCTILE_VALUES_48 OCTILE_VALUES_32, OCTILE_EIGHT(16)
#define OCTILE_VALUES_64 OCTILE_VALUES_48, OCTILE_EIGHT(24)
#define OCTILE_VALUES_80 OCTILE_VALUES_64, OCTILE_EIGHT(32)
#define OCTILE_VALUES_96 OCTILE_VALUES_80, OCTILE_EIGHT(40)
#define OCTILE_VALUES_112 OCTILE_VALUES_96, OCTILE_EIGHT(48)
#define OCTILE_VALUES_128 OCTILE_VALUES_112, OCTILE_EIGHT(56)
#define OCTILE_VALUES_144 OCTILE_VALUES_128, OCTILE_EIGHT(64)
#define OCTILE_VALUES_160 OCTILE_VALUES_144, OCTILE_EIGHT(72)
#define OCTILE_VALUES_176 OCTILE_VALUES_160, OCTILE_EIGHT(80)
#define OCTILE_VALUES_192 OCTILE_VALUES_176, OCTILE_EIGHT(88)

// The descriptors and the flag are listed as outputs only so that they come first, and the
// accumulators are numbered alike at every width.
#define OCTILE_WGMMA(width, dtype, types, suffix)                                              \
  template <>                                                                                  \
  OCTILE_DEVICE void wgmma<width, DType::dtype>(float (&d)[(width) / 2], uint64_t left,        \
                                                uint64_t right, int add) {                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; "                                  \
                 "wgmma.mma_async.sync.aligned.m64n" #width types                              \
                 " {" OCTILE_NAMES_##width "}, %0, %1, add, 1, 1" suffix "; }"                 \
                 : "+l"(left), "+l"(right), "+r"(add), OCTILE_VALUES_##width);                 \
  }

OCTILE_WGMMA(16, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(32, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(64, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(80, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(96, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(112, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(128, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(144, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(160, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(192, kFloat8E4M3, "k32.f32.e4m3.e4m3", "")
OCTILE_WGMMA(96, kFloat32, "k8.f32.tf32.tf32", "")
OCTILE_WGMMA(128, kFloat32, "k8.f32.tf32.tf32", "")
// The 16-bit forms can transpose their operands. Ours are K-major.
OCTILE_WGMMA(128, kBFloat16, "k16.f32.bf16.bf16", ", 0, 0")
OCTILE_WGMMA(128, kFloat16, "k16.f32.f16.f16", ", 0, 0")
// clang-format on

}  // namespace octile::detail
