// The little that the extension needs of two stable C interfaces: DLPack's exchange table, through
// which torch describes its tensors, and NVIDIA's driver. It links to neither.
#pragma once

#include <stdint.h>

// DLTensor.
typedef struct {
    char *data;
    int32_t device_type, device_index;
    int32_t ndim;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    const int64_t *shape, *strides;  // in elements
    uint64_t byte_offset;
} TensorView;
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2 };  // device types
enum { DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4 };  // dtype codes

// DLPackExchangeAPI. Its functions need the GIL, and give -1 with an exception set.
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_CAPSULE "dlpack_exchange_api"
typedef struct {
    uint32_t major_version, minor_version;
    void *unused[4];
    int (*view)(void *tensor, TensorView *view);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} ExchangeTable;

// CUlaunchConfig.
typedef struct {
    unsigned grid[3], block[3];
    unsigned shared_bytes;
    void *stream;
    void *attributes;
    unsigned attribute_count;
} LaunchConfig;

// cuLaunchKernelEx, cuStreamIsCapturing and cuCtxGetCurrent. Each gives 0 if it succeeds.
typedef int (*LaunchKernel)(const LaunchConfig *, void *function, void **arguments, void **extra);
typedef int (*IsCapturing)(void *stream, int *status);
typedef int (*CurrentContext)(void **context);

// cuEventRecord and cuEventElapsedTime, likewise.
typedef int (*RecordEvent)(void *event, void *stream);
typedef int (*ElapsedTime)(float *milliseconds, void *start, void *end);
