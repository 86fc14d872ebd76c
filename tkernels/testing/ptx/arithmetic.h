/* The arithmetic that C lacks. `f32(bits)` is a register's value, and `to_f32(value)` its bits. */
#include "machine.h"

#define PUN(from, to, x) (((union { from a; to b; }){.a = (x)}).b)

static inline u64 ones(u32 n) { return n > 63 ? ~0ull : (1ull << n) - 1; }
static inline double two_to(int n) { return PUN(u64, double, (u64)(n + 1023) << 52); }

static inline float f32(u64 x) { return PUN(u32, float, x); }
static inline double f64(u64 x) { return PUN(u64, double, x); }
static inline double bf16(u64 x) { return f32(x << 16); }
static inline double f16(u64 x) {
  int exponent = x >> 10 & 31, fraction = x & 1023;
  double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                               : (fraction + (exponent ? 1024 : 0)) * two_to(MAX(exponent, 1) - 25);
  return x & 0x8000 ? -size : size;
}

/* Below 64 bits a GPU gives one NaN, whatever went in. */
static inline u64 to_f32(float x) { return x != x ? 0x7fffffff : PUN(float, u32, x); }
static inline u64 to_f64(double x) { return PUN(double, u64, x); }

/* Rounds once, to nearest even. A fraction that rounds up to 2 carries into the exponent. */
static inline u64 to_half(double x, int fraction_bits, int bias) {
  u64 bits = to_f64(x), sign = bits >> 63 << 15, infinity = (2 * bias + 1) << fraction_bits;
  int exponent = MAX((int)(bits >> 52 & 2047) - 1023, 1 - bias);
  if (exponent > bias) return x != x ? 0x7fff : sign | infinity;
  u64 significand = nearbyint(fabs(x) * two_to(fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}
static inline u64 to_f16(double x) { return to_half(x, 10, 15); }
static inline u64 to_bf16(double x) { return to_half(x, 7, 127); }

/* The .ftz modifier: a subnormal becomes a zero of its sign. */
static inline float ftz(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

/* These pass over a NaN, and put -0 below +0. */
#define FMIN(a, b) (a != a ? b : b != b ? a : a == b ? (signbit(a) ? a : b) : MIN(a, b))
#define FMAX(a, b) (a != a ? b : b != b ? a : a == b ? (signbit(a) ? b : a) : MAX(a, b))

/* Each nibble of `selector` picks one of the 8 bytes of b:a, or with its top bit that byte's sign. */
static inline u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 out = 0;
  for (int k = 0; k < 4; k++, selector >>= 4) {
    u32 byte = ((u64)b << 32 | a) >> 8 * (selector & 7) & 255;
    out |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * k;
  }
  return out;
}

static inline u64 extract_bits(u64 a, u32 start, u32 length, u32 width, int is_signed) {
  u64 field = ones(start < width ? MIN(length, width - start) : 0);
  int negative = is_signed && length && a >> MIN(start + length - 1, width - 1) & 1;
  return (a >> (start & 63) & field) | (negative ? ~field : 0);
}
