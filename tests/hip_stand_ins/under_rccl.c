/* What only the real RCCL asks of HIP and of rocm_smi. It is built together with hip.c.
 *
 * STAND_IN_HIP_FIRMWARE  the version of their compute firmware (200)
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, FIRST_BUS = 0xe0, PCI_EXPRESS = 1 };

int hipMalloc(void **out, size_t size);
int hipFree(void *ptr);
int hipRuntimeGetVersion(int *version);
int hipMemGetAddressRange(void **start, size_t *size, void *ptr);
int hipStreamCreateWithPriority(void **out, unsigned flags, int priority);
int hipEventCreateWithFlags(void **out, unsigned flags);
int standInMachineDevices(void);

/* Calls that the mock has no reason to refuse and nothing to do for. */
#define ACCEPT(name) int name(void) { return OK; }
ACCEPT(hipDeviceEnablePeerAccess)
ACCEPT(hipDeviceSetLimit)
ACCEPT(hipFuncSetAttribute)
ACCEPT(hipHostRegister)
ACCEPT(hipHostUnregister)
ACCEPT(hipMemPoolDestroy)
ACCEPT(hipMemPoolSetAttribute)
ACCEPT(rsmi_init)

static int answer(int *out, int value) {
    *out = value;
    return OK;
}

static int answer64(uint64_t *out, uint64_t value) {
    *out = value;
    return OK;
}

int hipDriverGetVersion(int *version) { return hipRuntimeGetVersion(version); }
int hipDeviceGet(int *device, int ordinal) { return answer(device, ordinal); }
int hipDeviceCanAccessPeer(int *can, int device, int peer) { return answer(can, 1); }
int hipStreamGetCaptureInfo_v2(void *stream, int *capturing) { return answer(capturing, 0); }

int hipExtMallocWithFlags(void **out, size_t size, unsigned flags) { return hipMalloc(out, size); }
int hipHostFree(void *ptr) { return hipFree(ptr); }
int hipHostGetDevicePointer(uint64_t *out, uint64_t ptr) { return answer64(out, ptr); }
int hipMemPoolCreate(uint64_t *pool) { return answer64(pool, 1); }
int hipEventCreate(void **out) { return hipEventCreateWithFlags(out, 0); }

/* Only kernels would use a peer's memory, so opening it gives other memory of the same size. */
typedef struct { size_t size, unused[7]; } MemoryHandle;
int hipIpcGetMemHandle(MemoryHandle *out, void *ptr) { return hipMemGetAddressRange(NULL, &out->size, ptr); }
int hipIpcOpenMemHandle(void **out, MemoryHandle handle, unsigned flags) { return hipMalloc(out, handle.size); }
int hipIpcCloseMemHandle(void *ptr) { return hipFree(ptr); }

int hipStreamCreateWithFlags(void **out, unsigned flags) {
    return hipStreamCreateWithPriority(out, flags, 0);
}

int hipLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    function(argument);
    return OK;
}

int hipFuncGetAttributes(char attributes[56], const void *kernel) {
    memset(attributes, 0, 56);
    return OK;
}

void *__hipRegisterFatBinary(void *code) { return code; }

int rsmi_version_get(uint32_t version[6]) {
    memcpy(version, (uint32_t[6]){7, 8}, sizeof(uint32_t[6]));
    return OK;
}

int rsmi_status_string(int status, const char **text) {
    *text = "the stand-in refused";
    return OK;
}

int rsmi_num_monitor_devices(int *count) { return answer(count, standInMachineDevices()); }
int rsmi_dev_pci_id_get(uint32_t gpu, uint64_t *id) { return answer64(id, (FIRST_BUS + gpu) << 8); }
int rsmi_topo_get_link_weight(uint32_t from, uint32_t to, uint64_t *weight) { return answer64(weight, 40); }

int rsmi_topo_get_link_type(uint32_t from, uint32_t to, uint64_t *hops, int *type) {
    *hops = 2;
    return answer(type, PCI_EXPRESS);
}

int rsmi_dev_firmware_version_get(uint32_t gpu, int block, uint64_t *version) {
    const char *chosen = getenv("STAND_IN_HIP_FIRMWARE");
    return answer64(version, chosen ? atoi(chosen) : 200);
}
