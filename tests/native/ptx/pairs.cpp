// Instructions on pairs of narrow floats. The rounding is that of NVIDIA's host code for the same
// instructions, so it owes nothing to the project's own.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "instructions.h"

namespace {

b16 to_f16(f32 x) { return __half_raw(__float2half_rn(x)).x; }
b16 to_bf16(f32 x) { return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; }
f32 from_f16(b16 word) { return __half2float(__half_raw{word}); }
f32 from_bf16(b16 word) { return __bfloat162float(__nv_bfloat16_raw{word}); }

}  // namespace

b32 to_f16x2(f32 high, f32 low) { return b32(to_f16(high)) << 16 | to_f16(low); }
b32 to_bf16x2(f32 high, f32 low) { return b32(to_bf16(high)) << 16 | to_bf16(low); }

b16 to_e4m3x2(f32 high, f32 low) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

b16 to_e5m2x2(f32 high, f32 low) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2);
}

b32 each_f16x2(f32 (*operation)(f32, f32), b32 a, b32 b) {
  return to_f16x2(operation(from_f16(a >> 16), from_f16(b >> 16)),
                  operation(from_f16(a), from_f16(b)));
}

b32 each_bf16x2(f32 (*operation)(f32, f32), b32 a, b32 b) {
  return to_bf16x2(operation(from_bf16(a >> 16), from_bf16(b >> 16)),
                   operation(from_bf16(a), from_bf16(b)));
}
