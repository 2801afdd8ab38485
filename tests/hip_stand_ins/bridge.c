/* A libamdhip64.so that forwards to the CUDA runtime, so that hip-python and the shim can drive
 * an NVIDIA GPU. The two agree on the status codes, flags and enum values that pass through here.
 */
#include <cuda_runtime_api.h>
#include <string.h>

#define FORWARD(name, parameters, arguments) \
    int hip##name parameters { return cuda##name arguments; }

FORWARD(GetLastError, (void), ())
FORWARD(GetDeviceCount, (int *count), (count))
FORWARD(GetDevice, (int *device), (device))
FORWARD(SetDevice, (int device), (device))
FORWARD(DeviceSynchronize, (void), ())
FORWARD(Malloc, (void **out, size_t size), (out, size))
FORWARD(MemGetInfo, (size_t *unused, size_t *total), (unused, total))
FORWARD(Free, (void *ptr), (ptr))
FORWARD(Memcpy, (void *dst, const void *src, size_t size, int kind), (dst, src, size, kind))
FORWARD(StreamCreateWithPriority, (cudaStream_t *out, unsigned flags, int priority),
        (out, flags, priority))
FORWARD(StreamDestroy, (cudaStream_t stream), (stream))
FORWARD(StreamQuery, (cudaStream_t stream), (stream))
FORWARD(StreamSynchronize, (cudaStream_t stream), (stream))
FORWARD(StreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
        (stream, event, flags))
FORWARD(EventCreateWithFlags, (cudaEvent_t *out, unsigned flags), (out, flags))
FORWARD(EventDestroy, (cudaEvent_t event), (event))
FORWARD(EventQuery, (cudaEvent_t event), (event))
FORWARD(EventRecord, (cudaEvent_t event, cudaStream_t stream), (event, stream))

const char *hipGetErrorName(int status) { return cudaGetErrorName(status); }
const char *hipGetErrorString(int status) { return cudaGetErrorString(status); }

int hipGetDevicePropertiesR0600(char *out, int device) {
    struct cudaDeviceProp found = {0};
    int status = cudaGetDeviceProperties(&found, device);
    memcpy(out, found.name, 256);
    memcpy(out + 256, &found.uuid, 16);
    memcpy(out + 360, (int[]){found.major, found.minor}, 2 * sizeof(int));
    return status;
}

typedef struct {
    int type, device;
    void *device_pointer, *host_pointer;
    int is_managed;
    unsigned flags;
} PointerAttributes;

int hipPointerGetAttributes(PointerAttributes *out, const void *ptr) {
    struct cudaPointerAttributes found = {0};
    int status = cudaPointerGetAttributes(&found, ptr);
    *out = (PointerAttributes){found.type, found.device, found.devicePointer, found.hostPointer,
                               found.type == cudaMemoryTypeManaged, 0};
    return status;
}
