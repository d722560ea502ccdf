// Keeps more values alive than it has registers for.
__global__ void __maxnreg__(24) reverse(volatile float* data) {
  constexpr int kCount = 64;
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < kCount; ++i) data[i] = values[kCount - 1 - i];
}
