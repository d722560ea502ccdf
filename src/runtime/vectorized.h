// Marks a host function to be compiled for AVX2 as well, for the CPUs that have it.
#pragma once

#ifdef __x86_64__
#define OCTILE_VECTORIZED [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define OCTILE_VECTORIZED
#endif
