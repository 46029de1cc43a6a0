// The six layers of MiniLM on one AVX-512 core: no padding, and only [CLS] in the last layer.
// Forward products are in bfloat16, backward products in int8, and all else in float32.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

using V = __m512;
using I = __m512i;
using bf = uint16_t;
constexpr int D = 384, Q = 3 * D, F = 4 * D, HEADS = 12, LAYERS = 6, LONGEST = 512;
constexpr int OUTS[4] = {Q, D, F, D}, INS[4] = {D, D, D, F};
constexpr long W[5] = {0, Q * D, Q * D + D * D, Q * D + D * D + F * D, 12 * D * D};
constexpr long BIAS[4] = {W[4], W[4] + Q, W[4] + Q + D, W[4] + Q + D + F};
constexpr long NORM1 = BIAS[3] + D, NORM2 = NORM1 + 2 * D, PER_LAYER = NORM2 + 2 * D;

#define INLINE static inline __attribute__((always_inline))
INLINE V all(float x) { return _mm512_set1_ps(x); }
INLINE V ld(const float* p) { return _mm512_loadu_ps(p); }
INLINE V ld(const bf* p) {
  return (V)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)), 16);
}
INLINE void st(float* p, V v) { _mm512_storeu_ps(p, v); }
INLINE void st(bf* p, V v) { _mm256_storeu_si256((__m256i*)p, (__m256i)_mm512_cvtneps_pbh(v)); }
INLINE V larger(V most, V v) { return _mm512_max_ps(most, _mm512_abs_ps(v)); }
INLINE float sum(V v) { return _mm512_reduce_add_ps(v); }
INLINE int up(int n, int to) { return (n + to - 1) / to * to; }
INLINE V vexp(V x) {
  V t = _mm512_max_ps(x, all(-80)) * 1.44269504f, n = _mm512_roundscale_ps(t, 0), f = t - n;
  V p = ((((1.339887e-3f * f + 9.67554e-3f) * f + 5.550357e-2f) * f + .2402212f) * f + .6931472f);
  return _mm512_scalef_ps(p * f + 1.f, n);
}

static bool wants_all_rows;  // of the last layer too
static I state[4];
INLINE I random_bits() {  // xoshiro128+ in each lane
  I out = _mm512_add_epi32(state[0], state[3]), t = _mm512_slli_epi32(state[1], 9);
  state[2] ^= state[0], state[3] ^= state[1], state[1] ^= state[2], state[0] ^= state[3];
  state[2] ^= t, state[3] = _mm512_rol_epi32(state[3], 11);
  return out;
}
INLINE __mmask16 kept(float drop) {
  if (!drop) return 0xffff;
  return _mm512_cmpge_epu32_mask(random_bits(), _mm512_set1_epi32(drop * 4294967296.));
}

INLINE void transpose(I* r) {
  const I low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const I high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int stage = 0; stage < 4; stage++) {
    I t[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      t[2 * i] = _mm512_permutex2var_epi32(r[i], low, r[i + 8]);
      t[2 * i + 1] = _mm512_permutex2var_epi32(r[i], high, r[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) r[i] = t[i];
  }
}

#define ROW(op, at, t, a, b, c) \
  "vpbroadcastd " at ",%%zmm" #t "\n" op " %%zmm24,%%zmm" #t ",%%zmm" #a "\n" \
  op " %%zmm25,%%zmm" #t ",%%zmm" #b "\n" op " %%zmm26,%%zmm" #t ",%%zmm" #c "\n"
#define EACH ".irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23\n"
#define TILE(op) \
  asm volatile(EACH "vpxord %%zmm\\i,%%zmm\\i,%%zmm\\i\n.endr\n.p2align 6\n1:\n" \
    "vmovups (%[b]),%%zmm24\nvmovups 64(%[b]),%%zmm25\nvmovups 128(%[b]),%%zmm26\n" \
    "prefetcht1 (%[next])\n" \
    ROW(op, "(%[a])", 27, 0, 1, 2) ROW(op, "(%[a],%[s])", 28, 3, 4, 5) \
    ROW(op, "(%[a],%[s],2)", 29, 6, 7, 8) ROW(op, "(%[a],%[s3])", 30, 9, 10, 11) \
    ROW(op, "(%[a4])", 27, 12, 13, 14) ROW(op, "(%[a4],%[s])", 28, 15, 16, 17) \
    ROW(op, "(%[a4],%[s],2)", 29, 18, 19, 20) ROW(op, "(%[a4],%[s3])", 30, 21, 22, 23) \
    "add %[step],%[a]\nadd %[step],%[a4]\nadd $192,%[b]\nadd %[pace],%[next]\ndec %[k]\njnz 1b\n" \
    EACH "vmovups %%zmm\\i,64*\\i(%[out])\n.endr\n" \
    : [a] "+&r"(a), [a4] "+&r"(a4), [b] "+&r"(b), [k] "+&r"(k), [next] "+&r"(next) \
    : [s] "r"(s), [s3] "r"(3 * s), [step] "r"(step), [pace] "r"(pace), [out] "r"(out) \
    : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
      "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "xmm16", "xmm17", "xmm18", \
      "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", \
      "xmm29", "xmm30")

// B lies in panels of 48 columns and `depth` 4-byte groups. A lies in rows, or in panels of 16.
template <bool is_int8, bool is_paneled, class Done>
static void product(const void* A, const void* B, int rows, int columns, long depth, Done done) {
  const long s = is_paneled ? 4 : 4 * depth, step = is_paneled ? 64 : 4;
  const int chunk = is_paneled ? 64 : std::max(64, int(400000 / s) / 8 * 8);
  const int span = up((rows + (rows - 1) / chunk) / ((rows - 1) / chunk + 1), 8);
  for (int first = 0; first < rows; first += span)
    for (int n = 0, last = std::min(rows, first + span); n < columns; n += 48) {
      const char *panel = (const char*)B + n * depth * 4, *next = panel + 192 * depth;
      const long pace = std::min(64, 192 / ((last - first + 7) / 8) + 1);
      for (int m = first; m < last; m += 8) {
        const char* a = (const char*)A + (is_paneled ? m / 16 * 64 * depth + m % 16 * 4 : m * s);
        const char *a4 = a + 4 * s, *b = panel;
        long k = depth;
        V out[24];
        if (is_int8) TILE("vpdpbusd"); else TILE("vdpbf16ps");
        for (int i = 0; i < std::min(8, last - m); i++)
          for (int j = 0; j < 3; j++) done(long(m + i), n + 16 * j, out[3 * i + j]);
      }
    }
}

struct Quantized {  // the sums undo the offset of 128 in the other factor
  I* values;
  alignas(64) float scale[F];
  alignas(64) int sums[F];
  V at(int n, V raw) const {
    return _mm512_cvtepi32_ps(_mm512_sub_epi32((I)raw, *(const I*)(sums + n))) * ld(scale + n);
  }
};
struct Packed {
  I* forward;
  Quantized backward, rough;
  alignas(64) float most[F], inputs[F], balance[F];
};
struct Model {
  float* weights;
  bool is_watching;
  Packed packed[LAYERS][4];
};
struct Arena {
  char* at;
  template <class T>
  T* take(long count) {
    T* found = (T*)at;
    at += (count * sizeof(T) + 63) / 64 * 64 + 64;
    return found;
  }
};
static char* const scratch = (char*)aligned_alloc(1 << 21, 1l << 31);

INLINE I four_rows(const V* v) {
  I q[4];
  for (int i = 0; i < 4; i++) q[i] = _mm512_cvtps_epi32(v[i]);
  I bytes = _mm512_packs_epi16(_mm512_packs_epi32(q[0], q[1]), _mm512_packs_epi32(q[2], q[3]));
  return _mm512_shuffle_epi8(bytes, _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400));
}
INLINE void put(Quantized& to, int group, int groups, int n, I bytes) {
  to.values[(n / 48 * groups + group) * 3 + n % 48 / 16] = bytes;
  I& sums = *(I*)(to.sums + n);
  sums = _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(-128), bytes);
}

template <class T>
static void quantize_rows(const T* x, int rows, int width, uint8_t* out, float* scales, const float* balance = nullptr) {
  for (long m = 0; m < rows; m++, x += width) {
    auto at = [=](int n) { return balance ? ld(x + n) * ld(balance + n) : ld(x + n); };
    V most = all(1e-30f), other = most;
    for (int n = 0; n < width; n += 32) most = larger(most, at(n)), other = larger(other, at(n + 16));
    most = _mm512_max_ps(most, other);
    const float inverse = 1 / (scales[m] = _mm512_reduce_max_ps(most) / 127);
    for (int n = 0; n < width; n += 16)
      *(__m128i*)(out + m * width + n) =
          _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(at(n) * inverse + 128.f));
  }
}

template <class Done>
static void linear(Model& model, int layer, int which, const bf* x, int rows, bool is_rough, Done done) {
  const float* bias = model.weights + layer * PER_LAYER + BIAS[which];
  Packed& own = model.packed[layer][which];
  const int in = INS[which], out = OUTS[which];
  for (long m = 0; model.is_watching && m < rows; m++)
    for (int k = 0; k < in; k += 16) st(own.inputs + k, larger(ld(own.inputs + k), ld(x + m * in + k)));
  if (!is_rough || layer + 1 == LAYERS && which)
    return product<false, false>(x, own.forward, rows, out, in / 2,
                                 [=](long m, int n, V v) { done(m, n, v + ld(bias + n)); });
  Arena arena{scratch + (1 << 30)};
  auto bytes = arena.take<uint8_t>((rows + 8l) * in);
  auto scales = arena.take<float>(rows);
  quantize_rows(x, rows, in, bytes, scales, own.balance);
  product<true, false>(bytes, own.rough.values, rows, out, in / 4, [=, &own](long m, int n, V v) {
    done(m, n, own.rough.at(n, v) * scales[m] + ld(bias + n));
  });
}

template <class Done>
static void linear_back(Model& model, int layer, int which, const bf* x, const float* dy, int rows,
                        float* grads, bool adds, Done done) {
  const int in = INS[which], out = OUTS[which], groups = (rows + 3) / 4;
  Arena arena{scratch + (1 << 30)};
  auto bytes = arena.take<uint8_t>((rows + 8l) * out);
  auto scales = arena.take<float>(rows);
  I* left = arena.take<I>(groups * out / 16);
  Quantized right{arena.take<I>(groups * in / 16)};
  alignas(64) float most[F] = {}, inverse[F];
  float *db = grads + BIAS[which], *dw = grads + W[which];
  for (long m = 0; m < rows; m++)
    for (int n = 0; n < in; n += 16) st(right.scale + n, larger(ld(right.scale + n), ld(x + m * in + n)));
  for (int n = 0; n < in; n++) inverse[n] = 1 / (right.scale[n] = right.scale[n] / 127 + 1e-30f);
  for (long g = 0; g < groups; g++)
    for (int n = 0; n < in; n += 16) {
      V v[4];
      for (int i = 0; i < 4; i++) v[i] = 4 * g + i < rows ? ld(x + (4 * g + i) * in + n) * ld(inverse + n) : all(0);
      put(right, g, groups, n, four_rows(v));
    }
  for (long m = 0; m < rows; m++) {
    quantize_rows(dy + m * out, 1, out, bytes + m * out, scales + m);
    for (int n = 0; n < out; n += 16) {
      V v = ld(dy + m * out + n);
      st(most + n, larger(ld(most + n), v)), st(db + n, ld(db + n) + v);
    }
  }
  for (int n = 0; n < out; n++) inverse[n] = 1 / (most[n] = most[n] / 127 + 1e-30f);
  for (long g = 0; g < groups; g++) {
    V dither[4];  // rounding at random keeps the small rows in the mean
    for (V& each : dither) each = _mm512_cvtepi32_ps(random_bits()) * 0x1.ffp-33f;
    for (int n = 0; n < out; n += 16) {
      V v[4];
      for (int i = 0; i < 4; i++)
        v[i] = 4 * g + i < rows ? ld(dy + (4 * g + i) * out + n) * ld(inverse + n) + dither[i] : all(0);
      left[n / 16 * groups + g] = four_rows(v) ^ _mm512_set1_epi8(-128);
    }
  }
  product<true, true>(left, right.values, out, in, groups, [&](long m, int n, V v) {
    v = right.at(n, v) * most[m];
    if (adds) st(dw + m * in + n, v + ld(dw + m * in + n)); else _mm512_stream_ps(dw + m * in + n, v);
  });
  const Quantized& weights = model.packed[layer][which].backward;
  product<true, false>(bytes, weights.values, rows, in, out / 4,
                       [=, &weights](long m, int n, V v) { done(m, n, weights.at(n, v) * scales[m]); });
}

// out[i][j] = a[i] . b[j], over a head's 32 features
static void dots(const float* a, long lda, int rows, const float* b, int length, float* out) {
  const int padded = up(length, 16);
  for (int j = 0; j < length; j += 16) {
    I t[32];
    for (int half = 0; half < 32; half += 16) {
      for (int i = 0; i < 16; i++) t[half + i] = (I)(j + i < length ? ld(b + (j + i) * Q + half) : all(0));
      transpose(t + half);
    }
    for (int i = 0; i < rows; i += 4) {
      V s[8] = {};
#pragma GCC unroll 16
      for (int d = 0; d < 16; d++)
#pragma GCC unroll 8
        for (int r = 0; r < 8; r++) s[r] += (V)t[d + r / 4 * 16] * a[(i + r % 4) * lda + d + r / 4 * 16];
      for (int r = 0; r < 4; r++) st(out + (i + r) * padded + j, s[r] + s[r + 4]);
    }
  }
}

// out[i] = the sum over j of p[i * down + j * across] * b[j]
template <class T>
static void mix(const float* p, long down, long across, int rows, const float* b, long ldb, int count, T* out, long ldo) {
  for (int i = 0; i < rows; i += 4) {
    V s[8] = {};
    for (int j = 0; j < count; j++)
#pragma GCC unroll 8
      for (int r = 0; r < 8; r++) s[r] += ld(b + j * ldb + r % 2 * 16) * p[(i + r / 2) * down + j * across];
#pragma GCC unroll 8
    for (int r = 0; r < 8; r++)
      if (i + r / 2 < rows) st(out + (i + r / 2) * ldo + r % 2 * 16, s[r]);
  }
}

struct Norm {
  float *unit, *inverse;
  __mmask16* kept;
};
struct Saved {
  int rows;
  bf *x, *context, *middle, *hidden, *slope;
  float *qkv, *shares;  // a share that dropout removed is negative
  Norm norms[2];
};
static Saved layout(Arena& arena, int layer, const int* starts, int texts) {
  const long tokens = starts[texts], rows = layer + 1 < LAYERS || wants_all_rows ? tokens : texts;
  long shares = 0;
  for (int t = 0; t < texts; t++) shares += HEADS * (starts[t + 1] - starts[t]) * up(starts[t + 1] - starts[t], 16);
  Saved s{int(rows), arena.take<bf>((tokens + 8) * D), arena.take<bf>((rows + 8) * D), arena.take<bf>((rows + 8) * D),
          arena.take<bf>((rows + 8) * F), arena.take<bf>(rows * F), arena.take<float>((tokens + 4) * Q),
          arena.take<float>(shares)};
  for (Norm& n : s.norms) n = {arena.take<float>(rows * D), arena.take<float>(rows), arena.take<__mmask16>(rows * 24)};
  return s;
}

static void add_and_norm(float* x, const float* added, int rows, const float* gain, Norm norm, float drop, bf* copy) {
  for (long m = 0; m < rows; m++) {
    V v[24], total = all(0), squares = all(0);
    for (int j = 0; j < 24; j++) {
      __mmask16 keep = norm.kept[m * 24 + j] = kept(drop);
      total += v[j] = ld(x + m * D + 16 * j) + _mm512_maskz_mul_ps(keep, ld(added + m * D + 16 * j), all(1 / (1 - drop)));
    }
    const float mean = sum(total) / D;
    for (V& each : v) each -= mean, squares += each * each;
    const float inverse = norm.inverse[m] = 1 / std::sqrt(sum(squares) / D + 1e-12f);
    for (int n = 0; n < D; n += 16) {
      V unit = v[n / 16] * inverse, y = unit * ld(gain + n) + ld(gain + D + n);
      st(norm.unit + m * D + n, unit), st(x + m * D + n, y);
      if (copy) st(copy + m * D + n, y);
    }
  }
}

static void norm_back(float* dx, float* dadded, int rows, const float* gain, float* dgain, Norm norm, float drop) {
  for (long m = 0; m < rows; m++) {
    V v[24], total = all(0), along = all(0);
    for (int n = 0; n < D; n += 16) {
      V dy = ld(dx + m * D + n), unit = ld(norm.unit + m * D + n);
      st(dgain + n, ld(dgain + n) + dy * unit), st(dgain + D + n, ld(dgain + D + n) + dy);
      total += v[n / 16] = dy * ld(gain + n), along += v[n / 16] * unit;
    }
    const float mean = sum(total) / D, slope = sum(along) / D;
    for (int n = 0; n < D; n += 16) {
      V g = (v[n / 16] - mean - ld(norm.unit + m * D + n) * slope) * norm.inverse[m];
      st(dx + m * D + n, g);
      st(dadded + m * D + n, _mm512_maskz_mul_ps(norm.kept[m * 24 + n / 16], g, all(1 / (1 - drop))));
    }
  }
}

constexpr float ROOT = 0.17677669529f;  // of 1 / 32
alignas(64) static float scores[(LONGEST + 4) * LONGEST], dropped[(LONGEST + 4) * LONGEST];

struct Adam {
  float keep, rate, root;
  V step(float* p, V g, float* m, float* v) const {
    V first = ld(m) * .9f + g * .1f, second = ld(v) * .999f + g * g * .001f;
    V deviation = second * _mm512_rsqrt14_ps(second + 1e-36f);
    V next = ld(p) * keep - rate * first * _mm512_rcp14_ps(deviation * root + 1e-8f);
    st(m, first), st(v, second), st(p, next);
    return next;
  }
};

extern "C" {
void seed(const void* bits) { memcpy(state, bits, sizeof state); }

long room(const int* starts, int texts) {
  Arena arena{nullptr};
  for (int layer = 0; layer < LAYERS; layer++) layout(arena, layer, starts, texts);
  return (long)arena.at;
}

// x becomes the [CLS] rows. Without `saved`, nothing is kept for a backward pass.
void forward(Model& model, float* x, const int* starts, int texts, char* saved, float drop, bool is_rough) {
  Arena arena{saved}, own{scratch};
  float* added = own.take<float>(starts[texts] * D);
  for (int layer = 0; layer < LAYERS; layer++) {
    if (!saved) arena = own;
    const Saved s = layout(arena, layer, starts, texts);
    const float* weights = model.weights + layer * PER_LAYER;
    const bool is_last = layer + 1 == LAYERS && !wants_all_rows;
    for (long i = 0; i < starts[texts] * D; i += 16) st(s.x + i, ld(x + i));
    linear(model, layer, 0, s.x, starts[texts], is_rough, [=](long m, int n, V v) { st(s.qkv + m * Q + n, v); });
    float* shares = s.shares;
    for (int t = 0; t < texts; t++)
      for (int head = 0; head < D; head += 32) {
        const int length = starts[t + 1] - starts[t], padded = up(length, 16), rows = is_last ? 1 : length;
        const float* q = s.qkv + long(starts[t]) * Q + head;
        const __mmask16 tail = 0xffff >> (padded - length);
        dots(q, Q, rows, q + D, length, scores);
        for (int i = 0; i < rows; i++) {
          float* row = scores + i * padded;
          st(row + padded - 16, _mm512_mask_mov_ps(all(-1e9f), tail, ld(row + padded - 16)));
          V most = ld(row), total = all(0);
          for (int j = 16; j < padded; j += 16) most = _mm512_max_ps(most, ld(row + j));
          const float top = _mm512_reduce_max_ps(most);
          for (int j = 0; j < padded; j += 16) {
            V e = vexp((ld(row + j) - top) * ROOT);
            total += e, st(row + j, e);
          }
          const float inverse = 1 / sum(total);
          for (int j = 0; j < padded; j += 16) {
            V share = ld(row + j) * inverse;
            __mmask16 keep = kept(drop);
            if (saved) st(shares + i * padded + j, _mm512_mask_mov_ps(-share, keep, share));
            st(row + j, _mm512_maskz_mul_ps(keep, share, all(1 / (1 - drop))));
          }
        }
        mix(scores, padded, 1, rows, q + 2 * D, Q, length, s.context + (is_last ? t : starts[t]) * D + head, D);
        shares += rows * padded;
      }
    for (int t = 1; is_last && t < texts; t++) memmove(x + t * D, x + starts[t] * D, 4 * D);
    auto to_added = [=](long m, int n, V v) { st(added + m * D + n, v); };
    linear(model, layer, 1, s.context, s.rows, is_rough, to_added);
    add_and_norm(x, added, s.rows, weights + NORM1, s.norms[0], drop, s.middle);
    linear(model, layer, 2, s.middle, s.rows, is_rough, [=](long m, int n, V v) {
      V t = _mm512_rcp14_ps(1.f + .2316419f * _mm512_abs_ps(v)), density = vexp(v * v * -.5f) * .39894228f;
      V tail = density * t * (.31938153f + t * (-.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
      V below = v < 0 ? tail : 1.f - tail;
      st(s.hidden + m * F + n, v * below);
      if (saved) st(s.slope + m * F + n, below + v * density);
    });
    linear(model, layer, 3, s.hidden, s.rows, is_rough, to_added);
    add_and_norm(x, added, s.rows, weights + NORM2, s.norms[1], drop, nullptr);
  }
}

// dx comes with the gradient of the [CLS] rows, and leaves with that of every token.
void backward(Model& model, float* dx, const int* starts, int texts, char* saved, float drop, float* all_grads, bool adds) {
  Arena arena{saved}, own{scratch};
  Saved layers[LAYERS];
  for (int layer = 0; layer < LAYERS; layer++) layers[layer] = layout(arena, layer, starts, texts);
  const long tokens = starts[texts];
  float *narrow = own.take<float>(tokens * D), *dcontext = own.take<float>((tokens + 4) * D), *wide = own.take<float>(tokens * F);
  auto to_dx = [=](long m, int n, V v) { st(dx + m * D + n, ld(dx + m * D + n) + v); };
  for (int layer = LAYERS; layer--;) {
    const Saved s = layers[layer];
    const float *weights = model.weights + layer * PER_LAYER, *shares = s.shares;
    float* grads = all_grads + layer * PER_LAYER;
    const bool is_last = layer + 1 == LAYERS;
    if (!adds) std::fill(grads + W[4], grads + PER_LAYER, 0.f);
    norm_back(dx, narrow, s.rows, weights + NORM2, grads + NORM2, s.norms[1], drop);
    linear_back(model, layer, 3, s.hidden, narrow, s.rows, grads, adds,
                [=](long m, int n, V v) { st(wide + m * F + n, v * ld(s.slope + m * F + n)); });
    linear_back(model, layer, 2, s.middle, wide, s.rows, grads, adds, to_dx);
    norm_back(dx, narrow, s.rows, weights + NORM1, grads + NORM1, s.norms[0], drop);
    linear_back(model, layer, 1, s.context, narrow, s.rows, grads, adds,
                [=](long m, int n, V v) { st(dcontext + m * D + n, v); });
    if (is_last) {
      memcpy(narrow, dx, 4 * D * texts), memset(dx, 0, 4 * D * tokens), memset(wide, 0, 4 * Q * tokens);
      for (int t = 0; t < texts; t++) memcpy(dx + starts[t] * D, narrow + t * D, 4 * D);
    }
    for (int t = 0; t < texts; t++)
      for (int head = 0; head < D; head += 32) {
        const int length = starts[t + 1] - starts[t], padded = up(length, 16), rows = is_last ? 1 : length;
        const float *q = s.qkv + long(starts[t]) * Q + head, *dout = dcontext + (is_last ? t : starts[t]) * D + head;
        float* dq = wide + long(starts[t]) * Q + head;
        dots(dout, D, rows, q + 2 * D, length, scores);
        for (int i = 0; i < rows * padded; i += padded) {
          V total = all(0);
          for (int j = i; j < i + padded; j += 16) {
            V share = _mm512_max_ps(ld(shares + j), all(0)) * (1 / (1 - drop)), part = share * ld(scores + j);
            st(dropped + j, share), st(scores + j, part), total += part;
          }
          const float mean = sum(total);
          for (int j = i; j < i + padded; j += 16) st(scores + j, (ld(scores + j) - _mm512_abs_ps(ld(shares + j)) * mean) * ROOT);
        }
        mix(scores, padded, 1, rows, q + D, Q, length, dq, Q);
        mix(scores, 1, padded, length, q, Q, rows, dq + D, Q);
        mix(dropped, 1, padded, length, dout, D, rows, dq + 2 * D, Q);
        shares += rows * padded;
      }
    linear_back(model, layer, 0, s.x, wide, tokens, grads, adds, to_dx);
  }
  _mm_sfence();
}

// One step of AdamW, unless `grads` is null. Either way, the weights are packed for the products.
void update(Model& model, const float* grads, float* first, float* second, float keep, float rate, float root) {
  const Adam adam{keep, rate, root}, undecayed{1, rate, root};
  float* p = model.weights;
  for (int layer = 0; layer < LAYERS; layer++) {
    for (int which = 0; which < 4; which++) {
      Packed& own = model.packed[layer][which];
      const int in = INS[which], out = OUTS[which];
      alignas(64) float inverse[F];
      for (int k = 0; k < in; k++) {  // by the last step's weights, which hardly differ
        inverse[k] = 1 / (own.backward.scale[k] = own.most[k] / 126 + 1e-30f);
        own.most[k] = own.backward.sums[k] = 0;
      }
      for (int n = 0; n < out; n += 16) {
        const long at = layer * PER_LAYER + W[which] + n * in;
        for (long i = at; grads && i < at + 16 * in; i += 16) adam.step(p + i, ld(grads + i), first + i, second + i);
        for (int k = 0; k < in; k += 32) {
          I t[16];
          for (int i = 0; i < 16; i++) t[i] = (I)_mm512_cvtne2ps_pbh(ld(p + at + i * in + k + 16), ld(p + at + i * in + k));
          transpose(t);
          for (int i = 0; i < 16; i++) _mm512_stream_si512(own.forward + (n / 48 * in / 2 + k / 2 + i) * 3 + n % 48 / 16, t[i]);
        }
        for (int k = 0; k < in; k += 16)
          for (int g = 0; g < 4; g++) {
            V v[4], most = ld(own.most + k);
            for (int i = 0; i < 4; i++) v[i] = ld(p + at + (4 * g + i) * in + k), most = larger(most, v[i]), v[i] *= ld(inverse + k);
            st(own.most + k, most), put(own.backward, n / 4 + g, out / 4, k, four_rows(v));
          }
      }
    }
    for (long i = layer * PER_LAYER + W[4]; grads && i < (layer + 1) * PER_LAYER; i += 16)
      undecayed.step(p + i, ld(grads + i), first + i, second + i);
  }
  _mm_sfence();
}

// AdamW on the words of the last 80 steps, after which momentum is spent. The others catch up later.
void update_words(float* p, float* grads, float* first, float* second, const long* seen, long* done, int words,
                  long step, const double* kept_so_far, float rate, float root) {
  for (long word = 0; word < words; word++) {
    if (step - seen[word] > 80 && step % 250) continue;
    const Adam adam{float(kept_so_far[step] / kept_so_far[done[word]]), rate, root};
    const long missed = step - 1 - done[word];
    const float fading = missed ? std::pow(.999f, missed) : 1;
    for (long i = word * D; i < (word + 1) * D; i += 16) {
      if (missed) st(first + i, all(0)), st(second + i, ld(second + i) * fading);
      const bool is_new = seen[word] == step;
      adam.step(p + i, is_new ? ld(grads + i) : all(0), first + i, second + i);
      if (is_new) st(grads + i, all(0));
    }
    done[word] = step;
  }
}

Model* create(float* weights, I* room) {
  Model* model = new Model{weights};
  for (int layer = 0; layer < LAYERS; layer++)
    for (int which = 0; which < 4; which++) {
      Packed& own = model->packed[layer][which];
      const long in = INS[which], size = in * OUTS[which] / 64;
      own.forward = room, own.backward.values = room + 2 * size, own.rough.values = room + 3 * size, room += 4 * size;
    }
  for (int pass = 0; pass < 2; pass++) update(*model, nullptr, nullptr, nullptr, 1, 0, 1);
  return model;
}

void want_all_rows(bool wanted) { wants_all_rows = wanted; }

void watch(Model& model) { model.is_watching = true; }

// Packs the weights in int8. Each input feature passes half of its watched size on to them.
void roughen(Model& model) {
  model.is_watching = false;
  for (int layer = 0; layer < LAYERS; layer++)
    for (int which = 0; which < 4; which++) {
      Packed& own = model.packed[layer][which];
      const long in = INS[which];
      for (int k = 0; k < in; k++) own.balance[k] = std::sqrt(own.most[k] / (own.inputs[k] + .1f));
      for (int n = 0; n < OUTS[which]; n++) {
        const float* row = model.weights + layer * PER_LAYER + W[which] + n * in;
        float most = 1e-30f;
        for (int k = 0; k < in; k++) most = std::max(most, std::abs(row[k] / own.balance[k]));
        own.rough.scale[n] = most / 127;
        for (int k = 0; k < in; k++) {
          const int value = std::lrint(row[k] / own.balance[k] * 127 / most);
          ((int8_t*)own.rough.values)[((n / 48 * in / 4 + k / 4) * 48 + n % 48) * 4 + k % 4] = value;
          own.rough.sums[n] += 128 * value;
        }
      }
    }
}
}
