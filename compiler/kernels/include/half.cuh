// The f16 storage type, which converts to and from float. CUDA's own cuda_fp16.h would need a toolkit at run time.
struct Half {
  unsigned short bits;
  Half() = default;
  __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
