// A histogram in two launches, which write it straight into pinned memory.
//
// `survey` leaves each block's range and sums in the scratch memory. `count` bins the elements, and
// its last block writes the result and clears the scratch for the next histogram on that stream.
// capture/media.py has the same in torch ops. After a change, run scripts/build-kernels.

#include <cuda_fp16.h>
#include <math_constants.h>

using Word = unsigned long long;

// histogram.py has these too.
constexpr int THREADS = 512;
constexpr int MOST_BLOCKS = 512;
constexpr int MOST_BINS = 512;
enum Type : Word { FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, INT16, INT8, UINT8 };

constexpr unsigned WHOLE_WARP = ~0u;
static_assert(MOST_BLOCKS <= THREADS && MOST_BINS <= THREADS, "each has a thread of its own");

struct Survey {
    double low, high, sum, squares, finite;  // of the finite elements
    double nonfinite;  // NaN if there is one, else inf, else -inf, else 0

    __device__ static Survey none(double nonfinite = 0) {
        return {CUDART_INF, -CUDART_INF, 0, 0, 0, nonfinite};
    }

    __device__ void add(double x) { add(isfinite(x) ? Survey{x, x, x, x * x, 1, 0} : none(x)); }

    __device__ void add(const Survey &other) {
        low = fmin(low, other.low);
        high = fmax(high, other.high);
        sum += other.sum;
        squares += other.squares;
        finite += other.finite;
        if (!nonfinite || isnan(other.nonfinite) || (nonfinite < 0 && other.nonfinite > 0))
            nonfinite = other.nonfinite;
    }
};

struct Scratch { Word finished_blocks, counts[MOST_BINS]; Survey surveys[MOST_BLOCKS]; };

struct Result {
    Word is_written;
    Survey survey;
    double edges[MOST_BINS + 1];
    Word counts[MOST_BINS];
};

struct Arguments {
    const void *elements;
    Word size;
    Type type;
    Word bins;
    Scratch *scratch;
    Result *result;
};

template <typename Element, typename Action>
__device__ void for_each_of(const Arguments &arguments, Action action) {
    const Element *elements = static_cast<const Element *>(arguments.elements);
    const Word first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
#pragma unroll 2
    for (Word at = first; at < arguments.size; at += stride) action(__ldg(elements + at));
}

// Calls `action` with each of this thread's elements, as a double.
template <typename Action>
__device__ void for_each(const Arguments &arguments, Action action) {
    auto from_bfloat16 = [&](unsigned bits) { action(__uint_as_float(bits << 16)); };
    auto from_float16 = [&](unsigned short bits) { action(__half2float(__ushort_as_half(bits))); };
    switch (arguments.type) {
    case FLOAT32: return for_each_of<float>(arguments, action);
    case BFLOAT16: return for_each_of<unsigned short>(arguments, from_bfloat16);
    case FLOAT16: return for_each_of<unsigned short>(arguments, from_float16);
    case FLOAT64: return for_each_of<double>(arguments, action);
    case INT64: return for_each_of<long long>(arguments, action);
    case INT32: return for_each_of<int>(arguments, action);
    case INT16: return for_each_of<short>(arguments, action);
    case INT8: return for_each_of<signed char>(arguments, action);
    case UINT8: return for_each_of<unsigned char>(arguments, action);
    }
}

// All of a block's threads call this once, and each gets the whole block's.
__device__ Survey of_block(Survey own) {
    __shared__ Survey of_warps[THREADS / 32];
#pragma unroll 1
    for (int distance = 16; distance; distance /= 2) {
        auto fetch = [=](double x) { return __shfl_down_sync(WHOLE_WARP, x, distance); };
        own.add(Survey{fetch(own.low), fetch(own.high), fetch(own.sum), fetch(own.squares),
                       fetch(own.finite), fetch(own.nonfinite)});
    }
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll 1
        for (int warp = 1; warp < THREADS / 32; warp++) own.add(of_warps[warp]);
        of_warps[0] = own;
    }
    __syncthreads();
    return of_warps[0];
}

// Of equal bins over the finite range. A constant gets a range of 1, as in NumPy.
__device__ double edge(const Survey &survey, unsigned index, unsigned bins) {
    double low = survey.finite ? survey.low : 0, high = survey.finite ? survey.high : 0;
    double margin = low == high ? 0.5 : 0;
    low -= margin;
    high += margin;
    return index == bins ? high : __dadd_rn(__dmul_rn(index, high / bins - low / bins), low);
}

// As np.histogram: a bin holds its left edge, and the last one its right edge too.
__device__ unsigned bin_of(double x, const double *edges, unsigned bins) {
    unsigned low = 0, high = bins;
    while (high - low > 1) {
        unsigned middle = (low + high) / 2;
        if (edges[middle] <= x) low = middle;
        else high = middle;
    }
    return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) survey(const Arguments arguments) {
    Survey own = Survey::none();
    for_each(arguments, [&](double x) { own.add(x); });
    own = of_block(own);
    if (threadIdx.x == 0) arguments.scratch->surveys[blockIdx.x] = own;
}

extern "C" __global__ void __launch_bounds__(THREADS) count(const Arguments arguments) {
    __shared__ double edges[MOST_BINS + 1];
    __shared__ unsigned counts[MOST_BINS];
    __shared__ bool is_last_block;
    Scratch &scratch = *arguments.scratch;
    Result &result = *arguments.result;
    const unsigned bins = arguments.bins, own = threadIdx.x;

    Survey whole = of_block(own < gridDim.x ? scratch.surveys[own] : Survey::none());
    if (own < bins) edges[own] = edge(whole, own, bins), counts[own] = 0;
    if (own == 0) edges[bins] = edge(whole, bins, bins);
    __syncthreads();
    for_each(arguments, [&](double x) {
        if (isfinite(x)) atomicAdd(&counts[bin_of(x, edges, bins)], 1);
    });
    __syncthreads();
    if (own < bins && counts[own]) atomicAdd(&scratch.counts[own], Word(counts[own]));

    // The fences keep the order: counts before the block is finished, the result before its flag.
    __threadfence();
    __syncthreads();
    if (own == 0) is_last_block = atomicAdd(&scratch.finished_blocks, 1) == gridDim.x - 1;
    __syncthreads();
    if (!is_last_block) return;
    __threadfence();
    if (own < bins) {
        result.edges[own] = edges[own];
        result.counts[own] = atomicExch(&scratch.counts[own], 0);
    }
    if (own == 0) {
        result.edges[bins] = edges[bins];
        result.survey = whole;
        scratch.finished_blocks = 0;
    }
    __threadfence_system();
    __syncthreads();
    if (own == 0) *static_cast<volatile Word *>(&result.is_written) = 1;
}
