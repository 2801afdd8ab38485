"""The device API's structs against the headers of each NCCL version that changed one."""

import re
import subprocess

import numpy as np
import pytest

from nccl import bindings
from nccl.bindings._internal import layouts
from support import vendor_files
from support.compiler import c_compiler

pytestmark = [pytest.mark.network, pytest.mark.slow, pytest.mark.timeout(900)]

# Before 2.32 the headers are C++, and expect these of CUDA's.
CUDA = """
#include <stddef.h>
#include <stdint.h>
typedef void *cudaStream_t, *cudaEvent_t;
typedef int CUmemLocationType;
#define __host__
#define __device__
"""
FIXED = "Team MultimemHandle LsaBarrierHandle GinBarrierHandle LLA2AHandle TeamRequirements"
# A field that only changed its name has the newest one here.
RENAMED = {
    ("DevComm", "ginTypes"): "ginNetDeviceTypes",
    ("GinBarrierHandle", "bufHandle"): "unused",
}


class Headers:
    def __init__(self, include, folder):
        self.include, self.folder = include, folder
        (folder / "cuda_runtime.h").write_text(f"#pragma once{CUDA}")
        for name in ("cuda.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
            (folder / name).touch()
        wanted = "core.h", "host.h", "impl/comm__types.h", "impl/ll_a2a__types.h"
        found = [name for name in wanted if (include / "nccl_device" / name).exists()]
        self.includes = "#include <stdio.h>\n#include <nccl.h>\n"
        self.includes += "".join(f"#include <nccl_device/{name}>\n" for name in found)
        self.text = self._compile(self.includes, "-E", "-P")

    def _compile(self, source, *flags):
        command = [*c_compiler(), "-w", f"-I{self.include}", f"-I{self.folder}", "-x", "c++", "-"]
        return subprocess.check_output([*command, *flags], input=source, text=True)

    def fields(self, struct):
        body = re.search(rf"struct nccl{struct} \{{(.*?)\}}", self.text, re.DOTALL)
        return re.findall(r"(\w+)(?:\[\w+\])?[,;]", body[1]) if body else []

    def run(self, statements):
        program = self.folder / "print"
        self._compile(f"{self.includes}int main() {{{statements}}}", "-o", program)
        return subprocess.check_output([program], text=True).split()

    def layouts(self, structs):
        """For each struct, its size and then each field's name, offset and size."""
        code = ""
        for struct in structs:
            code += f'printf("\\n%zu", sizeof(nccl{struct}));'
            for name in self.fields(struct):
                label = RENAMED.get((struct, name), name).lower().replace("_", "")
                place = f"offsetof(nccl{struct}, {name}), sizeof(nccl{struct}::{name})"
                code += f'printf(",{label}@%zu+%zu", {place});'
        return dict(zip(structs, self.run(code), strict=True))


def layout_of(struct):
    dtype = struct._dtype
    fields = [
        f"{name.replace('_', '')}@{dtype.fields[name][1]}+{dtype[name].itemsize}"
        for name in dtype.names
    ]
    return ",".join([str(dtype.itemsize), *fields])


@pytest.fixture(scope="module", params=vendor_files.NCCL_WHEELS)
def release(request, tmp_path_factory):
    headers = Headers(vendor_files.nccl_headers(request.param), tmp_path_factory.mktemp("headers"))
    (version,) = headers.run('printf("%d", NCCL_VERSION_CODE);')
    return int(version), headers


def test_every_struct(release):
    version, headers = release
    ours = {name: getattr(bindings, name) for name in FIXED.split() if headers.fields(name)}
    assert len(ours) >= 5
    ours["DevCommRequirements"] = layouts.requirements_class(version)
    ours["DevComm"] = layouts.dev_comm_class(version)
    node = bindings.DevResourceRequirements
    ours[node.__name__] = layouts._variant(node, layouts._fields_in(node, version), version)
    assert {name: layout_of(struct) for name, struct in ours.items()} == headers.layouts(ours)


def test_the_window_inside_a_device_communicator(release):
    version, headers = release
    inner = layouts.dev_comm_class(version)._dtype["resource_window_inlined"]
    place = 'printf("%zu ", offsetof(decltype(ncclDevComm::resourceWindow_inlined), {}));'
    theirs = headers.run("".join(map(place.format, ["lsaFlatBase", "stride4G", "mcOffset4K"])))
    ours = [inner.fields[name][1] for name in ("lsa_flat_base", "stride4g", "mc_offset4k")]
    assert ours == list(map(int, theirs))
    if 22807 <= version < 23000:
        theirs = headers.layouts(["Window_vidmem"])["Window_vidmem"]
        assert layout_of(bindings.Window_vidmem) == theirs


def test_the_defaults(release):
    version, headers = release
    if version < 22900:
        assert (
            "REQUIREMENTS_INITIALIZER" not in (headers.include / "nccl_device/core.h").read_text()
        )
        return
    names = headers.fields("DevCommRequirements")
    theirs = headers.run(
        "ncclDevCommRequirements fresh = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;"
        + "".join(f'printf("%lld ", (long long)fresh.{name});' for name in names)
    )
    fresh = layouts.requirements_class(version)()
    fresh.version = version
    assert np.array(fresh._record()[0].item(), np.int64).tolist() == list(map(int, theirs))
