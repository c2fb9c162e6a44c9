// Kernels that machine_code.py must find fault with. It knows a pass by its name.

#include <cuda_fp16.h>

#include <cstring>

extern "C" {

__global__ void ScalePassThatCopiesBytes(const float* in, char* out) {
  const unsigned short bits = __half_as_ushort(__float2half_rn(*in));
  memcpy(out, &bits, sizeof bits);
}

// What ptxas made of that, asked for outright so that a mended ptxas makes it too.
__global__ void KernelThatConverts(const __half* in, unsigned short* out) {
  *out = __half2ushort_rz(*in);
}

__global__ void ReadPassThatConverts(const float* in, int* out) { *out = static_cast<int>(*in); }

__global__ void AddPassThatContracts(float* values) { values[0] += values[1] * values[2]; }

__global__ void ReadPassThatFlushes(float* value) {
  asm("add.rn.ftz.f32 %0, %0, %0;" : "+f"(*value));
}

__global__ void ReadPassThatSpills(int* values) {
  volatile int table[64];
  table[values[0]] = 1;
  values[0] = table[values[1]];
}
}
