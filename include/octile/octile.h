// Octile: block-scaled FP8 matrix products for NVIDIA Hopper.
#pragma once

#include "octile/error.h"
#include "octile/fused.h"
#include "octile/gemm.h"
#include "octile/gemm_list.h"
#include "octile/gradients.h"
#include "octile/info.h"
#include "octile/moe.h"
#include "octile/quantize.h"
#include "octile/router.h"
#include "octile/tensor.h"
