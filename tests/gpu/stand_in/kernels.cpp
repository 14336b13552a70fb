// Runs the product's fold.cu on the CPU, one thread after another. It is compiled once for each ELEMENT.

#include <bit>
#include <cstring>

#include "kernels.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)

namespace {

struct uint4 { unsigned words[4]; };
struct { unsigned x; } blockIdx, blockDim, threadIdx;

int __ffs(unsigned bits) { return __builtin_ffs(bits); }
unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
float from_half(unsigned short x) { return std::bit_cast<_Float16>(x); }
unsigned short to_half(float x) { return std::bit_cast<unsigned short>(_Float16(x)); }

// The entries have C's linkage, so each type's need names of their own.
#define fold CONCAT(fold_, ELEMENT)
#define located_min CONCAT(located_min_, ELEMENT)
#define located_max CONCAT(located_max_, ELEMENT)
#define CONCAT_NOW(a, b) a##b
#define CONCAT(a, b) CONCAT_NOW(a, b)
#include "fold.cu"

template <class Body> void each_thread(Grid grid, Body body) {
    blockDim.x = grid.threads;
    for (blockIdx.x = 0; blockIdx.x < grid.blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < grid.threads; threadIdx.x++) body();
}

Launch folding(void **parameters, Grid grid) {
    return [given = *static_cast<Arguments *>(parameters[0]), grid](Reach reach) {
        Arguments arguments = given;
        auto find = [&](void *address, bool is_partial) {
            return reach(reinterpret_cast<u64>(address), given.len * (is_partial ? sizeof(Wide) : sizeof(Element)));
        };
        for (u32 source = 0; source < given.count; source++)
            arguments.sources[source] = find(given.sources[source], given.partial_sources >> source & 1);
        arguments.into = find(given.into, given.partial_into);
        each_thread(grid, [&] { fold(arguments); });
    };
}

template <void KERNEL(Located *, const Located *, u64)> Launch picking(void **parameters, Grid grid) {
    return pairwise<Located>(parameters, [grid](Located *totals, const Located *next, u64 len) {
        each_thread(grid, [&] { KERNEL(totals, next, len); });
    });
}

const bool IS_LISTED = (builtin_kernels()[TEXT(ELEMENT)] = {{"fold", folding}, {"located_min", picking<located_min>},
                                                            {"located_max", picking<located_max>}},
                        true);

}  // namespace
