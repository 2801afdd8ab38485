// Each rank adds its number to the next rank's window, between two barriers.
#include <nccl.h>
#include <nccl_device.h>

__global__ void add_to_next(ncclDevComm comm, ncclWindow_t window, int count) {
    ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), 0);
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);  // The next rank has filled it.
    float *next = (float *)ncclGetLsaPointer(window, 0, (comm.lsaRank + 1) % comm.lsaSize);
    for (int i = threadIdx.x; i < count; i += blockDim.x) next[i] += 10 * (comm.lsaRank + 1);
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);  // The previous one has added.
}

extern "C" void launch(const ncclDevComm *comm, ncclWindow_t window, int count, void *stream) {
    void *arguments[] = {(void *)comm, &window, &count};
#ifdef __HIP_PLATFORM_AMD__
    (void)hipLaunchKernel((void *)add_to_next, 1, 256, arguments, 0, (hipStream_t)stream);
#else
    cudaLaunchKernel((void *)add_to_next, 1, 256, arguments, 0, (cudaStream_t)stream);
#endif
}
