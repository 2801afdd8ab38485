# The RCCL C API, for `from nccl.bindings.cynccl cimport ...`. It needs no vendor header.
#
# Each function opens the library on first use and returns the library's status. It raises when
# the library or the symbol is missing, or when Ctrl-C ends a wait in the host backend.
#
# The build derives the call stubs, the Python wrappers, the enums and the structs from this file.
# A comment above a declaration is its docstring. After a declaration:
#   prefix X    what the Python names of an enum's members leave out
#   since N     the first RCCL version that reads a field
#   = V         a field's value in a new Python struct
#   wrapped     the public Python function is written by hand, or there is none

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

ctypedef void* cudaStream_t
ctypedef void* cudaEvent_t
ctypedef void* ncclComm_t
ctypedef void* ncclWindow_t
ctypedef void* ncclParamHandle_t

# What a call returns.
ctypedef enum ncclResult_t:  # prefix nccl
    ncclSuccess = 0
    ncclUnhandledCudaError = 1
    ncclSystemError = 2
    ncclInternalError = 3
    ncclInvalidArgument = 4
    ncclInvalidUsage = 5
    ncclRemoteError = 6
    ncclInProgress = 7
    ncclTimeout = 8
    ncclNumResults = 9
    _NCCLRESULT_T_INTERNAL_LOADING_ERROR = -42

# Element types. The two fp8 codes mean the GPU's own encoding, OCP or FNUZ.
ctypedef enum ncclDataType_t:  # prefix nccl
    ncclInt8 = 0
    ncclChar = 0
    ncclUint8 = 1
    ncclInt32 = 2
    ncclInt = 2
    ncclUint32 = 3
    ncclInt64 = 4
    ncclUint64 = 5
    ncclFloat16 = 6
    ncclHalf = 6
    ncclFloat32 = 7
    ncclFloat = 7
    ncclFloat64 = 8
    ncclDouble = 8
    ncclBfloat16 = 9
    ncclFloat8e4m3 = 10
    ncclFloat8e5m2 = 11
    ncclNumTypes = 12

# The count of built-in reductions, which fixes the width of their type in C.
ctypedef enum ncclRedOp_dummy_t:  # prefix nccl
    ncclNumOps_dummy = 5

# Built-in reductions. Values from NumOps up are made at run time.
ctypedef enum ncclRedOp_t:  # prefix nccl
    ncclSum = 0
    ncclProd = 1
    ncclMax = 2
    ncclMin = 3
    ncclAvg = 4
    ncclNumOps = 5
    ncclMaxRedOp = 2147483647

# Where the factor of a pre-multiplied sum lives.
ctypedef enum ncclScalarResidence_t:  # prefix ncclScalar
    ncclScalarDevice = 0
    ncclScalarHostImmediate = 1

# Figures about a communicator's GPU memory.
ctypedef enum ncclCommMemStat_t:  # prefix ncclStat
    ncclStatGpuMemSuspend = 0
    ncclStatGpuMemSuspended = 1
    ncclStatGpuMemPersist = 2
    ncclStatGpuMemTotal = 3

# Values of the config field hostCftMode.
ctypedef enum ncclHostCftMode_t:  # prefix ncclHostCft
    ncclHostCftDefault = -2147483648
    ncclHostCftEnable = 1
    ncclHostCftDisable = 2
    ncclHostCftFallback = 3

# Values of the config field nvlsHostMode.
ctypedef enum ncclNvlsHostMode_t:  # prefix ncclNvlsHostMode
    ncclNvlsHostModeDefault = -2147483648
    ncclNvlsHostModeEnable = 0
    ncclNvlsHostModeDisableTransport = 1
    ncclNvlsHostModeDisableSymmetricMultimem = 2
    ncclNvlsHostModeDisable = 2147483647

# How socket traffic is protected.
ctypedef enum ncclEncryptionMode_t:  # prefix NCCL_ENCRYPTION_MODE_
    NCCL_ENCRYPTION_MODE_NONE = 0
    NCCL_ENCRYPTION_MODE_PSK = 1

# Kinds of GPU-initiated networking. RCCL reports further values of its own.
ctypedef enum ncclGinType_t:  # prefix NCCL_GIN_TYPE_
    NCCL_GIN_TYPE_NONE = 0
    NCCL_GIN_TYPE_PROXY = 2
    NCCL_GIN_TYPE_GDAKI = 3
    NCCL_GIN_TYPE_GPI = 4
    NCCL_GIN_TYPE_EFA_GDA = 5
    NCCL_GIN_MAX_TYPES = 6

# Which ranks GPU-initiated networking connects.
ctypedef enum ncclGinConnectionType_t:  # prefix NCCL_GIN_CONNECTION_
    NCCL_GIN_CONNECTION_NONE = 0
    NCCL_GIN_CONNECTION_FULL = 1
    NCCL_GIN_CONNECTION_RAIL = 2
    NCCL_GIN_CONNECTION_CUSTOM_STRIDE = 3
    NCCL_GIN_CONNECTION_CUSTOM_ARRAY = 4

# Names one rendezvous of ranks.
ctypedef struct ncclUniqueId:
    char internal[128]

# Options for a new communicator, in the newest layout. An older library reads its own part.
ctypedef struct ncclConfig_t:
    size_t size  # = SIZE
    unsigned int magic  # = 0xCAFEBEEF
    unsigned int version  # = API_VERSION
    int blocking  # = UNSET
    int cgaClusterSize  # = UNSET
    int minCTAs  # = UNSET
    int maxCTAs  # = UNSET
    char* netName
    int splitShare  # = UNSET
    int trafficClass  # = UNSET, since 22600
    char* commName  # since 22700
    int collnetEnable  # = UNSET, since 22700
    int CTAPolicy  # = UNSET, since 22700
    int shrinkShare  # = UNSET, since 22700
    int nvlsCTAs  # = UNSET, since 22700
    int nChannelsPerNetPeer  # = UNSET, since 22800
    int nvlinkCentricSched  # = UNSET, since 22800
    int graphUsageMode  # = UNSET, since 22900
    int numRmaCtx  # = UNSET, since 22900
    int maxP2pPeers  # = UNSET, since 23000
    int graphStreamOrdering  # = UNSET, since 23005
    int launchOrderImplicit  # = UNSET, since 23100
    int numRmaSig  # = UNSET, since 23100
    int rmaEagerInit  # = UNSET, since 23100
    int hostCftMode  # = UNSET, since 23100
    int nvlsHostMode  # = UNSET, since 23200

# Which vendor's option an extension sets.
ctypedef struct ncclConfigExtKey_t:
    int vendorId
    int optionId

# The value of a vendor's option.
ctypedef union ncclConfigExtValue_t:
    int i
    char* s
    void* raw

# One vendor's option, in a linked list.
ctypedef struct ncclConfigExt_t:
    ncclConfigExt_t* next
    ncclConfigExtKey_t key
    ncclConfigExtValue_t val

ctypedef ncclConfigExt_t ncclConfigExt

# Options for one collective call.
ctypedef struct ncclCollConfig_t:
    size_t size  # = SIZE
    unsigned int magic  # = 0xCAFEBEEF
    unsigned int version  # = API_VERSION
    ncclConfigExt_t* ext
    int minCTAs  # = UNSET
    int maxCTAs  # = UNSET
    int nvlsCTAs  # = UNSET
    int cgaClusterSize  # = UNSET
    char* algSelection
    int forceAlgSelection  # = 1
    int CTAPolicy  # = UNSET
    uint64_t userProfilerTag
    cudaEvent_t launchCompletionEvent

# The outcome of a simulated group.
ctypedef struct ncclSimInfo_t:
    size_t size  # = SIZE
    unsigned int magic  # = 0x74685283
    unsigned int version  # = API_VERSION
    float estimatedTime  # = -1.0

# How many signals to await from one peer.
ctypedef struct ncclWaitSignalDesc_t:
    int opCnt
    int peer
    int sigIdx
    int ctx

# The mode and key of socket encryption.
ctypedef struct ncclEncryptionConfig_t:
    size_t size  # = SIZE
    unsigned int magic  # = 0xCAFEBEEF
    unsigned int version  # = API_VERSION
    int mode
    char* psk

# What a communicator can do. The library refuses a version above its own.
ctypedef struct ncclCommProperties_t:
    size_t size  # = SIZE
    unsigned int magic  # = 0xCAFEBEEF
    unsigned int version  # = API_VERSION
    int rank
    int nRanks
    int cudaDev
    int nvmlDev
    c_bool deviceApiSupport
    c_bool multimemSupport
    ncclGinType_t ginType
    int nLsaTeams
    c_bool hostRmaSupport
    ncclGinType_t railedGinType
    uint64_t commHash  # since 23100
    int ginMinStride  # since 23100
    ncclGinConnectionType_t ginConnectionType  # since 23100
    c_bool ginSupport[64]  # since 23100
    size_t devCommRuntimeVersionSize  # since 23100
    c_bool cftSupport  # since 23200
    c_bool cftMulticastSupport  # since 23200
    c_bool cftCountedSupport  # since 23200

cdef ncclResult_t ncclGetVersion(
    int* version
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetUniqueId(
    ncclUniqueId* uniqueId
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# The library's words for a result code.
cdef const char* ncclGetErrorString(ncclResult_t result) except?NULL nogil

# The library's last message, which may come from an earlier call.
cdef const char* ncclGetLastError(ncclComm_t comm) except?NULL nogil

cdef ncclResult_t ncclMemAlloc(
    void** ptr, size_t size
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Free memory from mem_alloc.
cdef ncclResult_t ncclMemFree(void* ptr) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclCommInitRank(
    ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommInitRankConfig(
    ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommInitRankScalable(
    ncclComm_t* newcomm, int nranks, int myrank, int nId, ncclUniqueId* commIds,
    ncclConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommInitAll(
    ncclComm_t* comm, int ndev, const int* devlist
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommSplit(
    ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommShrink(
    ncclComm_t comm, int* excludeRanksList, int excludeRanksCount, ncclComm_t* newcomm,
    ncclConfig_t* config, int shrinkFlags
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommGetUniqueId(
    ncclComm_t comm, ncclUniqueId* uniqueId
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommGrow(
    ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank, ncclComm_t* newcomm,
    ncclConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Flush a communicator's operations, ahead of destroying it.
cdef ncclResult_t ncclCommFinalize(
    ncclComm_t comm
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Free a communicator that is neither busy nor failed.
cdef ncclResult_t ncclCommDestroy(ncclComm_t comm) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# End a communicator's operations and free it, in any state.
cdef ncclResult_t ncclCommAbort(ncclComm_t comm) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# End a communicator's operations but keep it, to split, shrink or destroy.
cdef ncclResult_t ncclCommRevoke(
    ncclComm_t comm, int revokeFlags
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Release a communicator's GPU memory until comm_resume.
cdef ncclResult_t ncclCommSuspend(
    ncclComm_t comm, int flags
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Undo comm_suspend.
cdef ncclResult_t ncclCommResume(ncclComm_t comm) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclCommGetAsyncError(
    ncclComm_t comm, ncclResult_t* asyncError
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommCount(
    const ncclComm_t comm, int* count
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommCuDevice(
    const ncclComm_t comm, int* device
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommUserRank(
    const ncclComm_t comm, int* rank
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommMemStats(
    ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommQueryProperties(
    ncclComm_t comm, ncclCommProperties_t* props
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclCommRegister(
    const ncclComm_t comm, void* buff, size_t size, void** handle
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Undo comm_register.
cdef ncclResult_t ncclCommDeregister(
    const ncclComm_t comm, void* handle
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclCommWindowRegister(
    ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win, int winFlags
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Undo comm_window_register.
cdef ncclResult_t ncclCommWindowDeregister(
    ncclComm_t comm, ncclWindow_t win
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclWinGetUserPtr(
    ncclComm_t comm, ncclWindow_t win, void** outUserPtr
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclRedOpCreatePreMulSum(
    ncclRedOp_t* op, void* scalar, ncclDataType_t datatype, ncclScalarResidence_t residence,
    ncclComm_t comm
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Free a reduction from red_op_create_pre_mul_sum.
cdef ncclResult_t ncclRedOpDestroy(
    ncclRedOp_t op, ncclComm_t comm
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Reduce count elements from all ranks, for every rank.
cdef ncclResult_t ncclAllReduce(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Reduce count elements from all ranks, for the root.
cdef ncclResult_t ncclReduce(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
    int root, ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Copy count elements from the root to every rank.
cdef ncclResult_t ncclBroadcast(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Give every rank sendcount elements from each rank, in rank order.
cdef ncclResult_t ncclAllGather(
    const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
    ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Reduce across ranks and give rank i the i-th block of recvcount elements.
cdef ncclResult_t ncclReduceScatter(
    const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Send the i-th block of count elements to rank i, and receive one from each rank.
cdef ncclResult_t ncclAlltoAll(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
    cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Give the root count elements from each rank, in rank order.
cdef ncclResult_t ncclGather(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Give rank i the root's i-th block of count elements.
cdef ncclResult_t ncclScatter(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclAllReduce with options for this call.
cdef ncclResult_t ncclAllReduceConfig(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclReduce with options for this call.
cdef ncclResult_t ncclReduceConfig(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
    int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclBroadcast with options for this call.
cdef ncclResult_t ncclBroadcastConfig(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclAllGather with options for this call.
cdef ncclResult_t ncclAllGatherConfig(
    const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclReduceScatter with options for this call.
cdef ncclResult_t ncclReduceScatterConfig(
    const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclAlltoAll with options for this call.
cdef ncclResult_t ncclAlltoAllConfig(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
    cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclGather with options for this call.
cdef ncclResult_t ncclGatherConfig(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# ncclScatter with options for this call.
cdef ncclResult_t ncclScatterConfig(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Broadcast in place.
cdef ncclResult_t ncclBcast(
    void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
    cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Send count elements to a peer.
cdef ncclResult_t ncclSend(
    const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
    cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Receive count elements from a peer.
cdef ncclResult_t ncclRecv(
    void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
    cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# RCCL only.
cdef ncclResult_t ncclAllReduceWithBias(
    const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream, const void* acc
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# RCCL only. Counts and displacements are in elements.
cdef ncclResult_t ncclAlltoAllv(
    const void* sendbuff, const size_t* sendcounts, const size_t* sdispls, void* recvbuff,
    const size_t* recvcounts, const size_t* rdispls, ncclDataType_t datatype, ncclComm_t comm,
    cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Write count elements into a peer's window, at an offset in bytes, and signal the peer.
cdef ncclResult_t ncclPutSignal(
    const void* localbuff, size_t count, ncclDataType_t datatype, int peer, ncclWindow_t peerWin,
    size_t peerWinOffset, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
    cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Signal a peer, with no data.
cdef ncclResult_t ncclSignal(
    int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Make the stream wait for the signals that the descriptors name.
cdef ncclResult_t ncclWaitSignal(
    int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm, cudaStream_t stream
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Open a group in this thread. Groups nest.
cdef ncclResult_t ncclGroupStart() except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Close a group. The outermost end launches its calls.
cdef ncclResult_t ncclGroupEnd() except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclGroupSimulateEnd(
    ncclSimInfo_t* simInfo
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Set how communicators made from now on protect socket traffic.
cdef ncclResult_t ncclSetEncryption(
    const ncclEncryptionConfig_t* config
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclParamBind(
    ncclParamHandle_t* out, const char* key
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetI8(
    ncclParamHandle_t h, int8_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetI16(
    ncclParamHandle_t h, int16_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetI32(
    ncclParamHandle_t h, int32_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetI64(
    ncclParamHandle_t h, int64_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetU8(
    ncclParamHandle_t h, uint8_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetU16(
    ncclParamHandle_t h, uint16_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetU32(
    ncclParamHandle_t h, uint32_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetU64(
    ncclParamHandle_t h, uint64_t* out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetStr(
    ncclParamHandle_t h, const char** out
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGet(
    ncclParamHandle_t h, void* out, int maxLen, int* len
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetParameter(
    const char* key, const char** value, int* valueLen
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclParamGetAllParameterKeys(
    const char*** table, int* tableLen
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Print every parameter of the library.
cdef void ncclParamDumpAll() except* nogil

# The device API's host side. LSA peers are those whose memory a kernel can load and store, and GIN
# is networking that a kernel starts. Multimem (multicast memory) and CFT need NVIDIA's hardware.

ctypedef uint32_t ncclDevResourceHandle
ctypedef uint32_t ncclDevResourceHandle_t
ctypedef uint32_t ncclGinSignal_t
ctypedef uint32_t ncclGinCounter_t
ctypedef uint32_t ncclCftLeId
ctypedef uint32_t ncclCftLeId_t
ctypedef void* ncclDevCommWindowTable_t
ctypedef void* ncclGinWindow_t

# How the ranks of a CFT team are arranged.
ctypedef enum ncclCftTeamMode_t:  # prefix NCCL_CFT_TEAM_
    NCCL_CFT_TEAM_FLAT = 0
    NCCL_CFT_TEAM_HIER_MULTIMEM = 1
    NCCL_CFT_TEAM_HIER_LSA = 2

# The bits of the requirement cftCaps.
ctypedef enum ncclCftCap_t:  # prefix NCCL_CFT_
    NCCL_CFT_NONE = 0
    NCCL_CFT = 1
    NCCL_CFT_MULTIMEM = 2

# How a kernel's GIN barrier signals its peers.
ctypedef enum ncclGinBarrierOptions_t:  # prefix NCCL_
    NCCL_GIN_BARRIER_DEFAULT = 0
    NCCL_GIN_BARRIER_SIGNAL_EFFICIENT = 1

# What a kernel's GIN signal does to its target.
ctypedef enum ncclGinSignalOp_t:  # prefix ncclGinSignal
    ncclGinSignalInc = 0
    ncclGinSignalAdd = 1

# Evenly spaced ranks of a communicator, and this rank's place among them.
ctypedef struct ncclTeam_t:
    int nRanks
    int rank
    int stride

# A team's multicast mapping.
ctypedef struct ncclMultimemHandle_t:
    void* mcBasePtr

# Barriers among LSA peers.
ctypedef struct ncclLsaBarrierHandle_t:
    ncclDevResourceHandle_t bufHandle
    int nBarriers

# Barriers over CFT.
ctypedef struct ncclCftBarrierHandle_t:
    ncclDevResourceHandle_t bufHandle
    int nBarriers

# Barriers over GIN.
ctypedef struct ncclGinBarrierHandle_t:
    ncclGinSignal_t signal0
    ncclDevResourceHandle_t unused

# The slots of a low-latency all-to-all.
ctypedef struct ncclLLA2AHandle_t:
    ncclDevResourceHandle_t bufHandle
    uint32_t nSlots

# One team that a device communicator is to serve, in a linked list.
ctypedef struct ncclTeamRequirements_t:
    ncclTeamRequirements_t* next
    ncclTeam_t team
    c_bool multimem
    ncclMultimemHandle_t* outMultimemHandle

ctypedef ncclTeamRequirements_t ncclTeamRequirements

# One resource that a device communicator is to have, in a linked list.
ctypedef struct ncclDevResourceRequirements_t:
    ncclDevResourceRequirements_t* next
    size_t bufferSize
    size_t bufferAlign
    ncclDevResourceHandle_t* outBufferHandle
    int ginSignalCount  # since 22807
    int ginCounterCount  # since 22807
    ncclGinSignal_t* outGinSignalStart  # since 22807
    ncclGinCounter_t* outGinCounterStart  # since 22807

ctypedef ncclDevResourceRequirements_t ncclDevResourceRequirements

# What a device communicator is to have. An older library is given a copy in its own layout.
ctypedef struct ncclDevCommRequirements_t:
    size_t size  # = SIZE, since 22900
    unsigned int magic  # = 0xCAFEBEEF, since 22900
    unsigned int version  # = API_VERSION, since 22900
    ncclDevResourceRequirements_t* resourceRequirementsList
    ncclTeamRequirements_t* teamRequirementsList
    c_bool lsaMultimem
    int barrierCount  # since 22807
    int lsaBarrierCount
    int railGinBarrierCount  # since 22807
    int lsaLLA2ABlockCount  # since 22807
    int lsaLLA2ASlotCount  # since 22807
    c_bool ginForceEnable  # since 22807
    int ginContextCount  # = 4, since 22807
    int ginSignalCount  # since 22807
    int ginCounterCount  # since 22807
    ncclGinConnectionType_t ginConnectionType  # since 22907
    c_bool ginExclusiveContexts  # since 22907
    int ginQueueDepth  # since 22907
    int ginTrafficClass  # = UNSET, since 23000
    int worldGinBarrierCount  # since 23000
    c_bool ginStrongSignalsRequired  # = True, since 23007
    c_bool ginVaSignalsRequired  # = True, since 23007
    int ginCustomStride  # = 1, since 23100
    ncclGinType_t ginType  # since 23100
    c_bool useRuntimeVersion  # since 23100
    int cftCaps  # since 23100
    int cftBarrierCount  # since 23100
    int* ginCustomArray  # since 23206
    int ginCustomArrayCount  # since 23206

# A window as kernels see it, as far as NCCL 2.29 has it.
ctypedef struct ncclWindow_vidmem_t:
    void* winHost
    void* lsaFlatBase
    int lsaRank
    int worldRank
    uint32_t stride4G
    uint32_t mcOffset4K
    uint32_t ginOffset4K  # since 22807
    ncclGinWindow_t ginWins[4]  # since 22807

# The window that holds a device communicator's resources.
ctypedef struct ncclResourceWindow_vidmem_t:
    void* lsaFlatBase
    uint32_t stride4G
    uint32_t mcOffset4K

# A communicator as kernels see it, in the newest layout. An older library writes its own.
ctypedef struct ncclDevComm_t:
    unsigned int magic  # since 23000
    unsigned int version  # since 23000
    int rank
    int nRanks
    uint32_t nRanks_rcp32
    int lsaRank
    int lsaSize
    uint32_t lsaSize_rcp32
    ncclDevCommWindowTable_t windowTable
    ncclWindow_t resourceWindow
    ncclResourceWindow_vidmem_t resourceWindow_inlined  # since 23100
    ncclGinBarrierHandle_t hybridDenseGinBarrier  # since 23100
    ncclMultimemHandle_t lsaMultimem
    ncclLsaBarrierHandle_t lsaBarrier
    ncclGinBarrierHandle_t railGinBarrier  # since 22807
    uint8_t ginConnectionCount  # since 22907
    uint8_t backendIndex  # since 23100
    uint8_t ginNetDeviceTypes[4]  # since 22807
    void* ginHandles[4]  # since 22807
    int ginSignalCount  # since 22807
    int ginCounterCount  # since 22807
    uint64_t* ginSignalShadows  # since 22807
    uint32_t ginContextCount  # since 22907
    int ginConnectionStride  # since 23100
    int ginContextStride  # since 23100
    c_bool ginStrongLegacySignals  # since 23007
    uint32_t* abortFlag  # since 22907
    ncclLsaBarrierHandle_t hybridLsaBarrier  # since 23000
    ncclGinBarrierHandle_t hybridRailGinBarrier  # since 23000
    ncclGinBarrierHandle_t worldGinBarrier  # since 23000
    uint32_t ginConnectionStride_rcp32  # since 23100
    int cftRank  # since 23100
    int cftSize  # since 23100
    int cftMultimemRank  # since 23100
    int cftMultimemSize  # since 23100
    uint32_t cftMultimemSize_rcp32  # since 23100
    ncclCftLeId ucLeId  # since 23100
    ncclCftLeId mcLeId  # since 23100
    ncclCftBarrierHandle_t cftBarrier  # since 23100
    ncclCftBarrierHandle_t cftMultimemBarrier  # since 23100

cdef ncclResult_t ncclDevCommCreate(
    ncclComm_t comm, const ncclDevCommRequirements_t* reqs, ncclDevComm_t* outDevComm
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

# Free a device communicator.
cdef ncclResult_t ncclDevCommDestroy(
    ncclComm_t comm, const ncclDevComm_t* devComm
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# The team of all ranks.
cdef ncclTeam_t ncclTeamWorld(ncclComm_t comm) except* nogil

# The team of this rank's LSA peers.
cdef ncclTeam_t ncclTeamLsa(ncclComm_t comm) except* nogil

# The team of the ranks that have this rank's place in their LSA teams.
cdef ncclTeam_t ncclTeamRail(ncclComm_t comm) except* nogil

# The team that CFT reaches.
cdef ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode) except* nogil

# The team that CFT reaches by multicast.
cdef ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm) except* nogil

# The communicator's number for a member of a team.
cdef int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) except?-42 nogil

# The LSA team's number for a member of a team.
cdef int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank) except?-42 nogil

# Fill in the request for LSA barriers. Creating the device communicator completes the handle.
cdef ncclResult_t ncclLsaBarrierCreateRequirement(
    ncclTeam_t team, int nBarriers, ncclLsaBarrierHandle_t* outHandle,
    ncclDevResourceRequirements_t* outReq
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# Fill in the request for GIN barriers. Creating the device communicator completes the handle.
cdef ncclResult_t ncclGinBarrierCreateRequirement(
    ncclComm_t comm, ncclTeam_t team, int nBarriers, ncclGinBarrierHandle_t* outHandle,
    ncclDevResourceRequirements_t* outReq
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

# How many slots a low-latency all-to-all needs for so many elements of so many bytes.
cdef int ncclLLA2ACalcSlots(int maxElts, int maxEltSize) except?-42 nogil

# Fill in the request for such slots. Creating the device communicator completes the handle.
cdef ncclResult_t ncclLLA2ACreateRequirement(
    int nBlocks, int nSlots, ncclLLA2AHandle_t* outHandle, ncclDevResourceRequirements_t* outReq
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil

cdef ncclResult_t ncclGetPeerDevicePointer(
    ncclWindow_t window, size_t offset, int peer, void** outPtr
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetLsaDevicePointer(
    ncclWindow_t window, size_t offset, int lsaRank, void** outPtr
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetLsaMultimemDevicePointer(
    ncclWindow_t window, size_t offset, void** outPtr
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetMultimemDevicePointer(
    ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem, void** outPtr
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetPeerDeviceLeInfo(
    ncclWindow_t window, size_t offset, int peerWorld, ncclCftLeId* leId, size_t* leOffset
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetCftDeviceLeInfo(
    ncclWindow_t window, size_t offset, int peerCft, ncclTeam_t cftTeam, ncclCftLeId* leId,
    size_t* leOffset
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped

cdef ncclResult_t ncclGetMultimemDeviceLeInfo(
    ncclWindow_t window, size_t offset, ncclCftLeId* leId, size_t* leOffset
) except?_NCCLRESULT_T_INTERNAL_LOADING_ERROR nogil  # wrapped
