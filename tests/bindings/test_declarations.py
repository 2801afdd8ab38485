"""Our declarations against the vendors' own: each ROCm release's hip-python, and NVIDIA's nccl.h.

The host backend's header plays no part here, since it would share our mistakes.
"""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nccl.bindings
from nccl._cli.doctor.facts import RELEASES
from support import profiles, vendor_files
from support.compiler import c_compiler
from support.declarations import (
    Api,
    function_differences,
    our_name,
    read_functions,
    read_pxd,
    struct_differences,
    value_differences,
)

pytestmark = [
    pytest.mark.network,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.thread_unsafe(reason="the tests share a folder to compile in"),
]

PXD = Path(nccl.bindings.__file__).with_name("cynccl.pxd").read_text()
OURS = read_pxd(PXD)
NEWEST = list(profiles.releases())[-1]

# Each struct's Python class and NumPy dtype, and the macro that initialises it in C.
STRUCTS = {
    "ncclUniqueId": ("UniqueId", "unique_id_dtype", None),
    "ncclConfig_t": ("Config", "config_dtype", "NCCL_CONFIG"),
    "ncclConfigExt_t": ("ConfigExt", "config_ext_dtype", None),
    "ncclCollConfig_t": ("CollConfig", "coll_config_dtype", "NCCL_COLLCONFIG"),
    "ncclSimInfo_t": ("SimInfo", "sim_info_dtype", "NCCL_SIM_INFO"),
    "ncclWaitSignalDesc_t": ("WaitSignalDesc", "wait_signal_desc_dtype", None),
    "ncclEncryptionConfig_t": (
        "EncryptionConfig",
        "encryption_config_dtype",
        "NCCL_ENCRYPTION_CONFIG",
    ),
    "ncclCommProperties_t": ("CommProperties", "comm_properties_dtype", "NCCL_COMM_PROPERTIES"),
    "ncclDevCommRequirements_t": (
        "DevCommRequirements",
        "dev_comm_requirements_dtype",
        "NCCL_DEV_COMM_REQUIREMENTS",
    ),
    "ncclDevComm_t": ("DevComm", "dev_comm_dtype", None),
    "ncclDevResourceRequirements_t": (
        "DevResourceRequirements",
        "dev_resource_requirements_dtype",
        None,
    ),
    "ncclTeamRequirements_t": ("TeamRequirements", "team_requirements_dtype", None),
    "ncclTeam_t": ("Team", "team_dtype", None),
    "ncclMultimemHandle_t": ("MultimemHandle", "multimem_handle_dtype", None),
    "ncclLsaBarrierHandle_t": ("LsaBarrierHandle", "lsa_barrier_handle_dtype", None),
    "ncclCftBarrierHandle_t": ("CftBarrierHandle", "cft_barrier_handle_dtype", None),
    "ncclGinBarrierHandle_t": ("GinBarrierHandle", "gin_barrier_handle_dtype", None),
    "ncclLLA2AHandle_t": ("LLA2AHandle", "ll_a2a_handle_dtype", None),
    "ncclResourceWindow_vidmem_t": ("ResourceWindowVidmem", "resource_window_vidmem_dtype", None),
}
# The header leaves the types of these two members unnamed.
UNNAMED = {
    "ncclConfigExtKey_t": "__typeof__(((ncclConfigExt_t *)0)->key)",
    "ncclConfigExtValue_t": "__typeof__(((ncclConfigExt_t *)0)->val)",
}

each_release = pytest.mark.parametrize("rocm", profiles.releases())


def declared(rocm: str) -> Api:
    return read_pxd(vendor_files.rccl_declarations(rocm)[0])


def compiled(rocm: str) -> dict:
    found = vendor_files.rccl_declarations(rocm)[1]
    if not found:
        pytest.skip(f"no Python here can import ROCm {rocm}'s hip-python")
    return found


def release_values(rocm: str) -> dict[str, int]:
    values = dict(compiled(rocm)["values"])
    assert values.keys() == declared(rocm).values.keys()
    # This count grew when ncclTimeout was added. No call returns it.
    if "ncclTimeout" not in values:
        del values["ncclNumResults"]
    return values


def bare(name: str) -> str:
    return name.lower().replace("_", "")


def dtype_layout(struct: str) -> list[tuple[str, int, int]]:
    """Each field of the built package's dtype: its name, in bare letters, offset and size."""
    dtype: np.dtype = getattr(nccl.bindings, STRUCTS[struct][1])
    return [
        (bare(name.replace("event_handle", "event")), dtype.fields[name][1], dtype[name].itemsize)
        for name in dtype.names
    ]


def flat(layout: dict[str, tuple[int, int]]) -> list[tuple[str, int, int]]:
    return [(bare(name), offset, size) for name, (offset, size) in layout.items()]


@each_release
def test_functions(rocm):
    assert function_differences(OURS, declared(rocm)) == []


@each_release
def test_enum_values(rocm):
    assert value_differences(OURS, release_values(rocm)) == []


@each_release
def test_struct_fields_and_offsets(rocm):
    theirs = declared(rocm)
    assert {"ncclUniqueId", "ncclConfig_t"} <= theirs.structs.keys()
    assert struct_differences(OURS, theirs) == []
    for struct, fields in theirs.structs.items():
        assert dtype_layout(struct)[: len(fields)] == flat(theirs.layout(struct))


@each_release
def test_struct_sizes(rocm):
    theirs = declared(rocm)
    sizes = {re.sub(r"_v\d+$", "_t", name): size for name, size in compiled(rocm)["sizes"].items()}
    for struct in theirs.structs:
        assert sizes[struct] == theirs.size(struct)
        ours = getattr(nccl.bindings, STRUCTS[struct][1]).itemsize
        assert ours >= sizes[struct] if struct == "ncclConfig_t" else ours == sizes[struct]


@each_release
def test_the_config_fields_that_we_think_it_reads(rocm):
    block = PXD.partition("struct ncclConfig_t:")[2].partition("\n\n")[0]
    since = dict(re.findall(r"(\w+) +#.*since (\d+)", block))
    code = profiles.version_code(rocm)
    read = [name for _, name in OURS.structs["ncclConfig_t"] if int(since.get(name, 0)) <= code]
    assert read == [name for _, name in declared(rocm).structs["ncclConfig_t"]]


@each_release
def test_the_profile_has_the_symbols_and_config_of_the_release(rocm):
    theirs = declared(rocm)
    assert profiles.symbols(rocm) == theirs.functions.keys()
    assert profiles.config_size(rocm) == theirs.size("ncclConfig_t")
    assert profiles.config_end(rocm) == max(map(sum, theirs.layout("ncclConfig_t").values()))


@each_release
def test_the_versions_in_the_matrix_and_in_the_doctor(rocm):
    found = compiled(rocm)
    assert profiles.version_code(rocm) == found["rccl"]
    hip = (found["hip"] // 10_000_000, found["hip"] // 100_000 % 100)
    for known_hip, release in RELEASES.items():
        if release.rocm == rocm:
            assert (known_hip, release.rccl) == (hip, found["rccl"])


class Header:
    """NVIDIA's nccl.h, as the C compiler sees it."""

    INCLUDES = "".join(
        f"#include <{name}.h>\n"
        for name in (
            "stdbool",
            "stddef",
            "stdio",
            "nccl",
            "nccl_device/host",
            "nccl_device/impl/ll_a2a__types",
        )
    )

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.compiler = [*c_compiler(), "-w", f"-I{vendor_files.nccl_headers()}", f"-I{folder}"]
        (folder / "cuda_runtime.h").write_text(
            "typedef void *cudaStream_t, *cudaEvent_t; typedef int CUmemLocationType;"
        )
        for name in ("cuda.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
            (folder / name).touch()

    def _compile(self, source: str, *flags: object) -> str:
        command = [*self.compiler, "-x", "c", "-", *flags]
        return subprocess.check_output(command, input=source, text=True)

    def functions(self) -> Api:
        """All of nccl.h's functions, and those that we take from the device API's header."""
        functions = read_functions(self._compile("#include <nccl.h>\n", "-E", "-P"))
        everything = read_functions(self._compile(self.INCLUDES, "-E", "-P"))
        return Api(
            functions | {name: each for name, each in everything.items() if name in OURS.functions}
        )

    def evaluate(self, expressions: list[str]) -> list[int]:
        lines = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
        self._compile(f"{self.INCLUDES}int main(void) {{\n{lines}}}", "-o", self.folder / "print")
        return [int(line) for line in subprocess.check_output([self.folder / "print"]).split()]

    def layout(self, struct: str, fields: list[str]) -> tuple[int, dict[str, tuple[int, int]]]:
        kind = UNNAMED.get(struct, struct)
        size, *numbers = self.evaluate(
            [f"sizeof({kind})"]
            + [f"offsetof({kind}, {name})" for name in fields]
            + [f"sizeof((({kind} *)0)->{name})" for name in fields]
        )
        places = zip(numbers[: len(fields)], numbers[len(fields) :], strict=True)
        return size, dict(zip(fields, places, strict=True))


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    return Header(tmp_path_factory.mktemp("header"))


def test_functions_against_the_header(header):
    assert function_differences(OURS, header.functions()) == []


def test_every_function_of_ours_is_in_some_vendors_file(header):
    known = {our_name(name) for name in header.functions().functions | declared(NEWEST).functions}
    assert OURS.functions.keys() <= known
    assert len(OURS.functions) == len(re.findall(r"^cdef .*\(", PXD, re.MULTILINE))


def test_enum_values_against_the_header(header):
    names = [name for name in OURS.values if name != "_NCCLRESULT_T_INTERNAL_LOADING_ERROR"]
    assert value_differences(OURS, dict(zip(names, header.evaluate(names), strict=True))) == []


# test_device_layouts.py checks the window, which is declared as an older version has it.
@pytest.mark.parametrize("struct", [name for name in OURS.structs if name != "ncclWindow_vidmem_t"])
def test_structs_against_the_header(header, struct):
    size, layout = header.layout(struct, list(OURS.layout(struct)))
    assert (OURS.size(struct), OURS.layout(struct)) == (size, layout)
    if struct not in UNNAMED:
        assert dtype_layout(struct) == flat(layout)
        assert getattr(nccl.bindings, STRUCTS[struct][1]).itemsize == size


@pytest.mark.parametrize("struct", [name for name, (*_, macro) in STRUCTS.items() if macro])
def test_a_new_struct_is_filled_as_the_header_would(header, struct):
    name, _, macro = STRUCTS[struct]
    ours = np.frombuffer(getattr(nccl.bindings, name)(), np.int32).tolist()
    fresh = f"({{ static {struct} fresh = {macro}_INITIALIZER; (int *)&fresh; }})"
    theirs = header.evaluate([f"{fresh}[{index}]" for index in range(len(ours))])
    version = OURS.layout(struct)["version"][0] // 4
    assert ours.pop(version) <= theirs.pop(version)
    assert ours == theirs


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("int color, int key", "int key, int color", "ncclCommSplit"),
        ("void** ptr, size_t size", "void** ptr, int size", "ncclMemAlloc"),
        ("ncclUniqueId commId", "ncclUniqueId* commId", "ncclCommInitRank"),
        ("cudaStream_t stream, const void* acc", "cudaStream_t stream", "ncclAllReduceWithBias"),
        ("ncclResult_t ncclBcast(", "ncclResult_t ncclCast(", "ncclBcast"),
        ("ncclBfloat16 = 9", "ncclBfloat16 = 10", "ncclBfloat16"),
        ("internal[128]", "internal[64]", "ncclUniqueId"),
        ("char* netName", "int netName", "ncclConfig_t"),
        ("int opCnt\n    int peer", "int peer\n    int opCnt", "ncclWaitSignalDesc_t"),
    ],
)
def test_the_comparison_notices_a_mistake(right, wrong, named):
    assert right in PXD
    mistaken, theirs = read_pxd(PXD.replace(right, wrong)), declared(NEWEST)
    found = [
        *function_differences(mistaken, theirs),
        *struct_differences(mistaken, theirs),
        *value_differences(mistaken, release_values(NEWEST)),
    ]
    assert named in [difference.partition(":")[0] for difference in found]
