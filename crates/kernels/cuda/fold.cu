// Folds up to MAX_SOURCES buffers into one, left to right, in one pass. Compiled once per ELEMENT.
// The results have the same bits as those of src/cpu. `build_ptx.py` regenerates ptx/.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct Bool { u8 bits; };
template <class T> struct Complex { T re, im; };
typedef Complex<f32> Complex32;
typedef Complex<f64> Complex64;

// The constants are those of conga_core's element/float8.rs.
template <u32 FRACTION, u32 BIAS, u32 LARGEST, u32 NOT_A_NUMBER, bool HAS_INFINITY> struct Float8 {
    static constexpr u32 CUT = 23 - FRACTION, REBIAS = (127 - BIAS) << 23, LEAST_NORMAL = REBIAS + (1 << 23);
    static constexpr u32 GRID = LEAST_NORMAL + (CUT << 23);
    u8 bits;
};
typedef Float8<3, 7, 0x7e, 0x7f, false> e4m3;
typedef Float8<2, 15, 0x7b, 0x7e, true> e5m2;

// The order of conga_core::ReduceOp.
enum Op : u32 { SUM, PRODUCT, MIN, MAX, AVERAGE, BIT_AND, BIT_OR, BIT_XOR };

constexpr int MAX_SOURCES = 32;

// The layout of `Arguments` in src/device/cuda/launch.rs.
struct Arguments {
    void *sources[MAX_SOURCES];
    void *into;
    u64 len;
    u64 head;             // Elements before `into` reaches a 16-byte boundary.
    u32 count;
    u32 partial_sources;  // A bit for each source that is in the accumulator type.
    u32 partial_into;
    Op op;
    u32 divisor;
    u32 write_back;       // A bit for each source that gets the result too.
};

#define INLINE __device__ __forceinline__

template <class T> struct Accumulator { typedef T type; };
template <> struct Accumulator<f16> { typedef f32 type; };
template <> struct Accumulator<bf16> { typedef f32 type; };
template <> struct Accumulator<e4m3> { typedef f32 type; };
template <> struct Accumulator<e5m2> { typedef f32 type; };

typedef ELEMENT Element;
typedef Accumulator<Element>::type Wide;
constexpr int LANES = 16 / sizeof(Element);
constexpr bool WIDENS = sizeof(Wide) != sizeof(Element);

INLINE u32 bits(f32 x) { return __float_as_uint(x); }
INLINE u64 bits(f64 x) { return __double_as_longlong(x); }
INLINE f32 from_bits(u32 x) { return __uint_as_float(x); }
INLINE f64 from_bits(u64 x) { return __longlong_as_double(x); }

template <class T> INLINE T widen(T x) { return x; }
INLINE f32 widen(bf16 x) { return from_bits(u32(x.bits) << 16); }
// The tests also compile this file for the CPU, and bring their own pair of these.
#ifdef __CUDA_ARCH__
INLINE f32 from_half(u16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}
INLINE u16 to_half(f32 x) {
    u16 rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
    return rounded;
}
#endif
INLINE f32 widen(f16 x) { return from_half(x.bits); }
template <u32 F, u32 B, u32 LARGEST, u32 N, bool HAS_INFINITY> INLINE f32 widen(Float8<F, B, LARGEST, N, HAS_INFINITY> x) {
    u32 sign = u32(x.bits & 0x80) << 24, size = x.bits & 0x7f;
    if (size < 1 << F) return from_bits(sign | bits(from_bits(x.GRID + size) - from_bits(x.GRID)));
    if (size <= LARGEST) return from_bits(sign | ((size << x.CUT) + x.REBIAS));
    return from_bits(HAS_INFINITY && size == LARGEST + 1 ? sign | 0x7f800000u : 0x7fc00000u);
}

// Rounds to nearest even, and makes NaN canonical.
template <class T> INLINE void narrow(T x, T &out) { out = x; }
INLINE void narrow(f32 x, f32 &out) { out = x != x ? from_bits(0x7fc00000u) : x; }
INLINE void narrow(f64 x, f64 &out) { out = x != x ? from_bits(0x7ff8000000000000ull) : x; }
INLINE void narrow(f32 x, bf16 &out) { out.bits = x != x ? 0x7fc0 : (bits(x) + 0x7fff + (bits(x) >> 16 & 1)) >> 16; }
INLINE void narrow(f32 x, f16 &out) {
    u16 rounded = to_half(x);
    out.bits = x != x ? 0x7e00 : rounded;
}
template <u32 F, u32 B, u32 LARGEST, u32 N, bool HAS_INFINITY> INLINE void narrow(f32 x, Float8<F, B, LARGEST, N, HAS_INFINITY> &out) {
    u32 sign = bits(x) >> 24 & 0x80, wide = bits(x) & 0x7fffffff;
    u32 size = wide < out.LEAST_NORMAL ? bits(from_bits(wide) + from_bits(out.GRID)) - out.GRID
                                       : (wide - out.REBIAS + (1 << (out.CUT - 1)) - 1 + (wide >> out.CUT & 1)) >> out.CUT;
    out.bits = x != x || (size > LARGEST && !HAS_INFINITY) ? N : sign | (size > LARGEST ? LARGEST + 1 : size);
}
INLINE void narrow(Bool x, Bool &out) { out.bits = x.bits != 0; }
template <class T> INLINE void narrow(Complex<T> x, Complex<T> &out) {
    narrow(x.re, out.re);
    narrow(x.im, out.im);
}

// Integers compute as u64, which wraps where signed overflow would be undefined.
template <class T> struct Arithmetic {
    static INLINE T apply(Op op, T a, T b) {
        switch (op) {
            case PRODUCT: return T(u64(a) * u64(b));
            case MIN: return a < b ? a : b;
            case MAX: return a > b ? a : b;
            case BIT_AND: return a & b;
            case BIT_OR: return a | b;
            case BIT_XOR: return a ^ b;
            default: return T(u64(a) + u64(b));
        }
    }
    static INLINE T divide(T a, u64 by) { return sizeof(T) < 4 ? T(i32(a) / i32(by)) : T(a / T(by)); }
};

template <class T> struct FloatArithmetic {
    static INLINE T apply(Op op, T a, T b) {
        switch (op) {
            case PRODUCT: return a * b;
            // Equal numbers differ at most in the sign of zero. Unordered ones add up to NaN.
            case MIN: return a < b ? a : b < a ? b : a == b ? from_bits(bits(a) | bits(b)) : a + b;
            case MAX: return a > b ? a : b > a ? b : a == b ? from_bits(bits(a) & bits(b)) : a + b;
            default: return a + b;
        }
    }
    static INLINE T divide(T a, u64 by) { return a / T(by); }
};
template <> struct Arithmetic<f32> : FloatArithmetic<f32> {};
template <> struct Arithmetic<f64> : FloatArithmetic<f64> {};

template <> struct Arithmetic<Bool> {
    static INLINE Bool apply(Op op, Bool a, Bool b) { return {Arithmetic<u8>::apply(op, a.bits != 0, b.bits != 0)}; }
    static INLINE Bool divide(Bool a, u64) { return a; }
};

template <class T> struct Arithmetic<Complex<T>> {
    static INLINE Complex<T> apply(Op op, Complex<T> a, Complex<T> b) {
        if (op == PRODUCT) return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
        return {a.re + b.re, a.im + b.im};
    }
    static INLINE Complex<T> divide(Complex<T> a, u64 by) { return {a.re / T(by), a.im / T(by)}; }
};

template <class T, int N> struct alignas(N == 1 ? sizeof(T) : 16) Pack { T at[N]; };

template <int N> INLINE bool is_aligned(const void *at) { return N > 1 && reinterpret_cast<u64>(at) % 16 == 0; }

template <class T, int N> INLINE void move_aligned(void *into, const void *from) {
#pragma unroll
    for (int i = 0; i < sizeof(Pack<T, N>) / 16; i++) static_cast<uint4 *>(into)[i] = static_cast<const uint4 *>(from)[i];
}

template <class T, int N> INLINE void move(T *into, const T *from, bool aligned) {
    if (aligned) return move_aligned<T, N>(into, from);
#pragma unroll
    for (int i = 0; i < N; i++) into[i] = from[i];
}

template <class T, int N> INLINE Pack<Wide, N> widened(const Pack<T, N> &stored) {
    Pack<Wide, N> wide;
#pragma unroll
    for (int i = 0; i < N; i++) wide.at[i] = widen(stored.at[i]);
    return wide;
}

template <class T, int N> INLINE Pack<Wide, N> load_as(const void *base, u64 index) {
    const T *from = static_cast<const T *>(base) + index;
    Pack<T, N> stored;
    move<T, N>(stored.at, from, is_aligned<N>(from));
    return widened(stored);
}

template <int N> INLINE Pack<Wide, N> load(const Arguments &args, u32 source, u64 index) {
    if (WIDENS && args.partial_sources >> source & 1) return load_as<Wide, N>(args.sources[source], index);
    return load_as<Element, N>(args.sources[source], index);
}

template <class T, int N> INLINE void store_as(const Arguments &args, u64 index, const Pack<Wide, N> &wide) {
    Pack<T, N> stored;
#pragma unroll
    for (int i = 0; i < N; i++) narrow(wide.at[i], stored.at[i]);
    // Complex numbers may lie so that no head reaches a boundary.
    T *first = static_cast<T *>(args.into) + index;
    move<T, N>(first, stored.at, alignof(T) == sizeof(T) ? N > 1 : is_aligned<N>(first));
#pragma unroll 1
    for (u32 left = args.write_back; left; left &= left - 1) {
        T *into = static_cast<T *>(args.sources[__ffs(left) - 1]) + index;
        move<T, N>(into, stored.at, is_aligned<N>(into));
    }
}

template <Op OP, int N> INLINE void combine_by(Pack<Wide, N> &total, const Pack<Wide, N> &next) {
#pragma unroll
    for (int i = 0; i < N; i++) total.at[i] = Arithmetic<Wide>::apply(OP, total.at[i], next.at[i]);
}

// Memory is the bottleneck, so one uniform branch per pack costs nothing and spares a kernel per op.
template <int N> INLINE void combine(Op op, Pack<Wide, N> &total, const Pack<Wide, N> &next) {
    switch (op) {
        case PRODUCT: return combine_by<PRODUCT>(total, next);
        case MIN: return combine_by<MIN>(total, next);
        case MAX: return combine_by<MAX>(total, next);
        case BIT_AND: return combine_by<BIT_AND>(total, next);
        case BIT_OR: return combine_by<BIT_OR>(total, next);
        case BIT_XOR: return combine_by<BIT_XOR>(total, next);
        default: return combine_by<SUM>(total, next);
    }
}

template <int N> INLINE void fold_at(const Arguments &args, u64 index) {
    Pack<Wide, N> total;
    u32 source = 1;
    const Element *first = static_cast<Element *>(args.sources[0]) + index;
    const Element *second = static_cast<Element *>(args.sources[1]) + index;
    if (args.count > 1 && !(WIDENS && args.partial_sources & 3) && is_aligned<N>(first) && is_aligned<N>(second)) {
        // Both loads are in flight before either is unpacked.
        Pack<Element, N> a, b;
        move_aligned<Element, N>(&a, first);
        move_aligned<Element, N>(&b, second);
        total = widened(a);
        combine(args.op, total, widened(b));
        source = 2;
    } else {
        total = load<N>(args, 0, index);
    }
#pragma unroll 1
    for (; source < args.count; source++) combine(args.op, total, load<N>(args, source, index));
    if (args.divisor > 1) {
#pragma unroll
        for (int i = 0; i < N; i++) total.at[i] = Arithmetic<Wide>::divide(total.at[i], args.divisor);
    }
    if (WIDENS && args.partial_into) store_as<Wide>(args, index, total);
    else store_as<Element>(args, index, total);
}

// One pack per thread; the threads after the last pack take the ragged head and tail, an element each.
extern "C" __global__ void __launch_bounds__(256) fold(const __grid_constant__ Arguments args) {
    u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    u64 packs = (args.len - args.head) / LANES;
    if (thread < packs) return fold_at<LANES>(args, args.head + thread * LANES);
    u64 ragged = thread - packs;
    u64 index = ragged < args.head ? ragged : ragged + packs * LANES;
    if (index < args.len) fold_at<1>(args, index);
}

// The layout of conga_core::Located: the number's bytes, padded with zeros.
struct Located { u64 number, location; };

// Only numbers with an order have a location. The kernels of other types are never launched.
template <class T> INLINE T ordered(T x) { return x; }
template <class T> INLINE T ordered(Complex<T> x) { return x.re; }
INLINE u8 ordered(Bool x) { return x.bits; }

INLINE auto number_of(const Located &located) {
    Element number;
    memcpy(&number, &located, sizeof number);
    return ordered(widen(number));
}

// A NaN wins, -0 is below +0, and the lower location breaks a tie.
template <bool GREATEST> INLINE void pick(Located *totals, const Located *next, u64 len) {
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= len) return;
    Located total = totals[index], rival = next[index];
    auto ours = number_of(total), theirs = number_of(rival);
    bool wins = rival.location != total.location ? rival.location < total.location : rival.number < total.number;
    if ((ours != ours) != (theirs != theirs)) wins = theirs != theirs;
    else if (theirs < ours || ours < theirs) wins = (theirs > ours) == GREATEST;
    else if (ours == theirs && total.number != rival.number) wins = (rival.number < total.number) == GREATEST;
    if (wins) totals[index] = rival;
}

extern "C" __global__ void located_min(Located *totals, const Located *next, u64 len) { pick<false>(totals, next, len); }
extern "C" __global__ void located_max(Located *totals, const Located *next, u64 len) { pick<true>(totals, next, len); }
