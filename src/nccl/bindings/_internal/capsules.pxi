# Reading and making DLPack capsules, for the Python code that describes or owns memory.

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from nccl.bindings._internal cimport dlpack

cdef extern from "Python.h":
    # These take borrowed pointers, because a destructor must not revive its capsule.
    object new_capsule "PyCapsule_New"(void*, const char*, void (*)(PyObject*) noexcept)
    bint capsule_is "PyCapsule_IsValid"(PyObject*, const char*)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject*, const char*)
    bint Py_IsInitialized() nogil


ctypedef union EitherManaged:
    dlpack.Managed plain
    dlpack.ManagedVersioned versioned


ctypedef struct Export:
    EitherManaged managed  # first, so that a deleter's argument is the whole export
    PyObject* owner
    int64_t length
    int64_t stride


cdef void delete_export(void* export) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            take(&(<Export*>export).owner)
    free(export)


cdef void delete_if_unused(PyObject* capsule) noexcept:
    # A consumer renames the capsule when it takes over the deleter.
    if capsule_is(capsule, "dltensor"):
        delete_export(capsule_pointer(capsule, "dltensor"))
    elif capsule_is(capsule, "dltensor_versioned"):
        delete_export(capsule_pointer(capsule, "dltensor_versioned"))


def export_dlpack(
    owner, intptr_t ptr, int64_t nbytes, int device_type, int device_id, bint versioned,
    int code=0, int bits=8,
):
    """A capsule that shows memory as a flat array, by default of int8, and keeps `owner` alive."""
    cdef Export* export = <Export*>calloc(1, sizeof(Export))
    cdef dlpack.Tensor* tensor
    if export == NULL:
        raise MemoryError
    Py_INCREF(owner)
    export.owner = <PyObject*>owner
    export.length = nbytes * 8 // bits
    export.stride = 1
    if versioned:
        export.managed.versioned.major = 1
        export.managed.versioned.deleter = delete_export
        tensor = &export.managed.versioned.tensor
    else:
        export.managed.plain.deleter = delete_export
        tensor = &export.managed.plain.tensor
    tensor.data = <char*>ptr
    tensor.device_type = device_type
    tensor.device_id = device_id
    tensor.ndim = 1
    tensor.code, tensor.bits = code, bits
    tensor.lanes = 1
    tensor.shape = &export.length
    tensor.strides = &export.stride
    if versioned:
        return new_capsule(export, "dltensor_versioned", delete_if_unused)
    return new_capsule(export, "dltensor", delete_if_unused)


def read_dlpack(capsule):
    """(address, shape, strides, dtype, device, read-only) of a capsule, which stays unconsumed.

    Strides are in elements, or None for C order. A copy counts as read-only, since a write to it
    would be lost.
    """
    cdef dlpack.ManagedVersioned* managed
    cdef dlpack.Tensor* tensor
    cdef bint readonly = False
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        managed = <dlpack.ManagedVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if managed.major != 1:
            raise BufferError(f"DLPack {managed.major} is not supported: export version 1")
        tensor = &managed.tensor
        readonly = managed.flags & (dlpack.FLAG_READ_ONLY | dlpack.FLAG_COPIED) != 0
    elif PyCapsule_IsValid(capsule, "dltensor"):
        tensor = &(<dlpack.Managed*>PyCapsule_GetPointer(capsule, "dltensor")).tensor
    else:
        raise BufferError("__dlpack__ did not return an unused DLPack capsule")
    if tensor.ndim < 0 or (tensor.ndim > 0 and tensor.shape == NULL):
        raise BufferError("the DLPack tensor has no valid shape")
    strides = None
    if tensor.strides != NULL:
        strides = tuple([tensor.strides[axis] for axis in range(tensor.ndim)])
    return (
        0 if tensor.data == NULL else <size_t>tensor.data + tensor.byte_offset,
        tuple([tensor.shape[axis] for axis in range(tensor.ndim)]),
        strides,
        (tensor.code, tensor.bits, tensor.lanes),
        (tensor.device_type, tensor.device_id),
        readonly,
    )
