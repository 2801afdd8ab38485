# The DLPack 1.x binary interface.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    FLAG_READ_ONLY = 1
    FLAG_COPIED = 2


ctypedef struct Tensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


ctypedef struct Managed:
    Tensor tensor
    void* context
    void (*deleter)(void*) noexcept nogil


ctypedef struct ManagedVersioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(void*) noexcept nogil
    uint64_t flags
    Tensor tensor
