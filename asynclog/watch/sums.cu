// Adds the elements of many tensors to a table that has a row for each, reading each element once.
//
// A block takes one chunk of one tensor, and adds to that tensor's row with atomics. So a launch
// needs no scratch memory. torch_ops.py has the same for other devices.
// After a change, run scripts/build-kernels.

#include <cuda_fp16.h>

using Word = unsigned long long;

// kernel.py and ../capture/c/watch.c have these too.
constexpr int THREADS = 256;
constexpr Word CHUNK = 32768;  // elements
constexpr int MOST_TENSORS = 168;  // a launch's arguments are limited to 4 KB

constexpr int LOADS = 4;  // of 16 bytes, that a thread has in flight at once
constexpr unsigned WHOLE_WARP = ~0u;

// The columns of torch_ops.py. float64 holds any sum of squared float32s, so `scaled_squares` stays 0.
struct Row { double squares, scaled_squares, largest, nonzero, nans, infinities; };
enum Type : unsigned { FLOAT32, FLOAT16, BFLOAT16 };
// An absent tensor has no blocks, so its `first_block` is also that of the next.
struct Tensor { const void *address; Word size; unsigned first_block; Type type; };
struct Arguments { Row *rows; Word count; Tensor tensors[MOST_TENSORS]; };

// Of the elements that one thread has read.
struct Sums {
    double squares = 0;
    float largest = 0;
    unsigned nonzero = 0, nans = 0, infinities = 0;

    __device__ void add(float x) {
        if (isfinite(x)) {
            squares += double(x) * x;
            largest = fmaxf(largest, fabsf(x));
            nonzero += x != 0;
        } else {
            nans += isnan(x);
            infinities += !isnan(x);
        }
    }

    // In float32, as most GPUs are slow in float64. False, with nothing added, if float32 could not
    // hold the squares or an element is not finite.
    template <typename Element, int COUNT>
    __device__ bool add_quickly(const Element (&elements)[COUNT]) {
        float sum = 0, most = 0;
        unsigned count = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float x = elements[i];
            sum += x * x;
            most = fmaxf(most, fabsf(x));
            count += x != 0;
        }
        if (count && !(sum > 1e-28f && sum < 1e38f)) return false;
        squares += sum;
        largest = fmaxf(largest, most);
        nonzero += count;
        return true;
    }

    __device__ void add(const Sums &other) {
        squares += other.squares;
        largest = fmaxf(largest, other.largest);
        nonzero += other.nonzero;
        nans += other.nans;
        infinities += other.infinities;
    }

    // Leaves the whole warp's in its first thread.
    __device__ void add_warp() {
        for (int distance = 16; distance; distance /= 2) {
            auto fetch = [=](auto own) { return __shfl_down_sync(WHOLE_WARP, own, distance); };
            add({fetch(squares), fetch(largest), fetch(nonzero), fetch(nans), fetch(infinities)});
        }
    }
};

struct BFloat16 {
    unsigned short bits;
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// This thread's share of `size` elements. A view may begin at any element, so the first few and the
// last few are read singly, and those between 16 bytes at a time.
template <typename Element>
__device__ Sums read_chunk(const Element *elements, unsigned size) {
    constexpr unsigned PER_LOAD = sizeof(uint4) / sizeof(Element);
    unsigned head = min(unsigned(-Word(elements) % sizeof(uint4) / sizeof(Element)), size);
    unsigned loads = (size - head) / PER_LOAD, tail = head + loads * PER_LOAD;
    const uint4 *body = reinterpret_cast<const uint4 *>(elements + head);

    Sums sums;
    if (threadIdx.x < head) sums.add(elements[threadIdx.x]);
    if (tail + threadIdx.x < size) sums.add(elements[tail + threadIdx.x]);
    for (unsigned first = threadIdx.x; first < loads; first += LOADS * THREADS) {
        uint4 loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {  // zeros add nothing
            unsigned at = first + i * THREADS;
            loaded[i] = at < loads ? __ldg(body + at) : uint4{};
        }
        if (sums.add_quickly(reinterpret_cast<Element(&)[LOADS * PER_LOAD]>(loaded))) continue;
#pragma unroll 1
        for (unsigned at = first; at < min(first + LOADS * THREADS, loads); at += THREADS)
#pragma unroll 1
            for (unsigned i = 0; i < PER_LOAD; i++) sums.add(elements[head + at * PER_LOAD + i]);
    }
    return sums;
}

// All of a block's threads call this.
__device__ void add_to_row(Sums sums, Row &row) {
    __shared__ Sums of_warps[THREADS / 32];
    sums.add_warp();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sums;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < THREADS / 32; warp++) sums.add(of_warps[warp]);
    atomicAdd(&row.squares, sums.squares);
    atomicAdd(&row.nonzero, double(sums.nonzero));
    // Floats that are not negative have the order of their bits.
    atomicMax(reinterpret_cast<Word *>(&row.largest), Word(__double_as_longlong(sums.largest)));
    if (sums.nans) atomicAdd(&row.nans, double(sums.nans));
    if (sums.infinities) atomicAdd(&row.infinities, double(sums.infinities));
}

extern "C" __global__ void add_tensors(const Arguments arguments) {
    unsigned low = 0, high = arguments.count;  // bisect for this block's tensor
    while (high - low > 1) {
        unsigned middle = (low + high) / 2;
        if (arguments.tensors[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    Tensor tensor = arguments.tensors[low];
    Word start = (blockIdx.x - tensor.first_block) * CHUNK;
    unsigned size = min(tensor.size - start, CHUNK);
    Sums sums;
    switch (tensor.type) {
        case FLOAT32: sums = read_chunk((const float *)tensor.address + start, size); break;
        case FLOAT16: sums = read_chunk((const __half *)tensor.address + start, size); break;
        case BFLOAT16: sums = read_chunk((const BFloat16 *)tensor.address + start, size); break;
    }
    add_to_row(sums, arguments.rows[low]);
}
