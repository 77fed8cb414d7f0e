// Stands in for special_functions.cuh. A quotient is a little off, as the card's may be.

inline float quick_tanh(float x) { return __builtin_tanhf(x); }
inline float quick_exp2(float x) { return __builtin_exp2f(x); }
inline float quick_log2(float x) { return __builtin_log2f(x); }
inline float quick_rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float quick_quotient(float a, float b) { return a / b * (1 + 0x1p-23f); }
