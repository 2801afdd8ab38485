"""The doctor, on made-up machines with stand-ins for RCCL and HIP."""

import ast
import inspect
import json
import os
import pwd
import re
import subprocess
import sys
import textwrap

import pytest

from nccl._cli.doctor import software, system
from nccl._library import unused
from support.compiler import compile_library
from support.launchers import NCCL4PY, launch
from support.rocm_machine import HIP, RCCL, Machine, build_standins
from support.scripts import ROOT, environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.thread_unsafe(reason="each test changes its made-up machine"),
]

SITE = Machine.SITE

# What a folder cannot show is stood in for: /dev/shm's size, and the limit on locked memory.
DOCTOR = """
import resource, types
free = int(os.getenv("STANDIN_SHM_MIB", 8192))
os.statvfs = lambda path: types.SimpleNamespace(f_frsize=2**20, f_blocks=8192, f_bavail=free)
resource.getrlimit = lambda kind: (int(os.getenv("STANDIN_MEMLOCK", resource.RLIM_INFINITY)),) * 2
from nccl._cli import main
sys.exit(main(["doctor", *sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def standins(tmp_path_factory):
    return build_standins(tmp_path_factory.mktemp("standins"))


@pytest.fixture
def laptop(tmp_path, standins):
    return Machine(tmp_path / "machine", standins)


@pytest.fixture
def server(laptop):
    """A machine with two GPUs and ROCm 7.2, on which nothing is wrong."""
    laptop.add_gpu()
    laptop.add_gpu()
    laptop.add_rccl("opt/rocm/lib")
    laptop.write("opt/rocm/.info/version", "7.2.2-86\n")
    laptop.write("proc/cmdline", "ro quiet iommu=pt\n")
    laptop.write("proc/sys/kernel/numa_balancing", "0\n")
    for interface in ("lo", "eth0", "docker0"):
        laptop.write(f"sys/class/net/{interface}/operstate", "up\n")
    install(laptop, "hip_python", "7.2.2.562.43")
    laptop.env["NCCL_CUMEM_ENABLE"] = 1
    return laptop


def install(machine, name, version):
    machine.write(f"{SITE}/{name}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")


def examine(machine, first="", **env):
    done = machine.run(textwrap.dedent(first) + DOCTOR, "--json", check=False, **env)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert report["ok"] == all(each["severity"] != "fault" for each in report["findings"])
    return report


def findings(report):
    """Each finding as one line of text, by the name of its check."""
    return {
        each["check"]: "{severity}: {message} Fix: {remedy}".format(**each)
        for each in report["findings"]
    }


def the_finding(report):
    (text,) = findings(report).values()
    return text


def test_the_command_runs_on_this_machine():
    command = [sys.executable, "-m", "nccl", "doctor"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No fault found" in done.stdout


def test_a_laptop_is_no_fault(laptop):
    laptop.write("proc/cmdline", "ro quiet\n")
    laptop.write("proc/sys/kernel/numa_balancing", "1\n")
    report = examine(laptop, STANDIN_SHM_MIB=64, STANDIN_MEMLOCK=65536)
    assert (report["backend"], report["gpus"], report["findings"]) == ("host", [], [])
    assert "no AMD GPU" in report["reason"]
    assert report["features"]["shrink"] and report["communicator_started"]


def test_a_sound_server(server):
    report = examine(server)
    assert report["findings"] == []
    assert report["library"] == str(server.root / "opt/rocm/lib" / RCCL)
    assert report["tried"][0] == {
        "path": f"{server.root}/{SITE}/torch/lib/{RCCL}",
        "outcome": "not found",
    }
    assert report["tried"][-1] == {"path": report["library"], "outcome": "loaded"}
    versions = [report["versions"][name] for name in ("rccl", "hip", "rocm", "hip_python")]
    assert versions == ["2.27.7", "7.2.53211", "7.2.2-86", "7.2.2.562.43"]
    assert report["versions_agree"] is True
    assert [gpu["architecture"] for gpu in report["gpus"]] == ["gfx942", "gfx942"]
    assert report["visible_gpus"] == 2
    assert (report["features"]["windows"], report["features"]["shrink"]) == (True, False)


def test_the_text_fits_a_screen(server):
    for _ in range(6):
        server.add_gpu()
    server.write("proc/sys/kernel/numa_balancing", "1\n")
    text = server.run(DOCTOR).stdout
    assert len(text.splitlines()) <= 24
    for part in (
        "under /opt/rocm",
        "venv/lib/librccl.so[.1]: not found",
        "They belong together",
        "8 x Made-up GPU (gfx942, firmware 177); the runtime sees 8",
        "fix:    sudo sysctl kernel.numa_balancing=0",
        "No fault found",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("raise(SIGSEGV)", "crashed (Segmentation fault)"),
        ("_exit(0)", "ended the process with status 0"),
        ("pause()", "gave no answer in 2 s"),
    ],
)
def test_it_survives_a_library_that_fails_on_load(server, action, words):
    source = f"""
        #include <signal.h>
        #include <unistd.h>
        __attribute__((constructor)) static void start(void) {{
            if (write(1, "a banner", 8)) {action};
        }}
    """
    path = compile_library(source, server.root / "venv/lib" / RCCL)
    report = examine(server, "from nccl._cli.doctor import probe; probe.PATIENCE = 2")
    assert the_finding(report).startswith(f"fault: {path} {words} while loading the library")
    assert report["tried"][-1] == {"path": str(path), "outcome": words}
    assert len(report["gpus"]) == 2


def test_a_missing_rccl_is_a_fault_with_every_path(server):
    os.remove(server.root / "opt/rocm/lib" / RCCL)
    report = examine(server)
    assert the_finding(report).startswith("fault: This machine has an AMD GPU and HIP")
    assert "'rocm[libraries,device-gfx942]'" in the_finding(report).partition("Fix: ")[2]
    assert {"path": RCCL, "outcome": "not found"} in report["tried"]


def test_a_gpu_that_goes_unused_is_a_fault_if_rccl_supports_it(laptop):
    laptop.add_pci_gpu("0x030000", "0x15bf")
    assert the_finding(examine(laptop)).startswith("note: There is an AMD GPU at PCI address")
    laptop.add_pci_gpu("0x120000")
    assert findings(examine(laptop))["no-kfd"].startswith("fault:")
    assert the_finding(examine(laptop)).endswith("Fix: sudo modprobe amdgpu")
    laptop.write("sys/module/amdgpu/version")
    assert "--device /dev/kfd" in the_finding(examine(laptop))
    laptop.add_gpu()
    laptop.write("etc/os-release", "ID=fedora\n")
    assert findings(examine(laptop)) == {
        "no-rocm": "fault: This machine has an AMD GPU (gfx942), but no RCCL. Programs run on the "
        "CPU. Fix: sudo dnf install rccl"
    }
    assert findings(examine(laptop, NCCL4PY_BACKEND="host")) == {}


def test_gpu_code_that_is_not_installed_is_a_fault(server):
    server.env["STANDIN_ARCHITECTURE"] = "gfx942"
    with open(server.add_rccl(f"{SITE}/_rocm_sdk_libraries/lib"), "ab") as library:
        library.write(b"../.kpack/rccl_lib_gfx942.kpack")
    install(server, "rocm_sdk_core", "10.0.0")
    install(server, "hip_python", "10.0.0.0.1.2")
    server.env |= {"STANDIN_HIP": 71526333, "STANDIN_RCCL": 23004}
    text = findings(examine(server))["no-kernels"]
    assert text.startswith("fault") and text.endswith("'rocm[libraries,device-gfx942]==10.0.0'")
    server.write(f"{SITE}/_rocm_sdk_libraries/.kpack/rccl_lib_gfx942.kpack")
    assert "no-kernels" not in findings(examine(server))


@pytest.mark.parametrize(("needed", "given"), [(0, 1), (1, None)])
def test_the_remedy_for_memory_that_cannot_be_shared_has_been_tried(server, needed, given):
    server.env["STANDIN_IPC_MODE"] = needed
    text = the_finding(examine(server, HSA_ENABLE_IPC_MODE_LEGACY=given))
    assert text.startswith("fault") and text.endswith(f"export HSA_ENABLE_IPC_MODE_LEGACY={needed}")
    assert examine(server, HSA_ENABLE_IPC_MODE_LEGACY=needed)["findings"] == []


def test_two_gfx12_gpus_are_advised_a_protocol(server):
    server.env["STANDIN_ARCHITECTURE"] = "gfx1201"
    assert the_finding(examine(server)).endswith("export NCCL_PROTO=Simple")
    assert examine(server, NCCL_PROTO="Simple")["findings"] == []


def test_device_files_that_are_missing(server):
    os.remove(server.root / "dev/dri/renderD128")
    assert findings(examine(server, STANDIN_GPUS=1)) == {}
    os.remove(server.root / "dev/dri/renderD129")
    assert "--device /dev/dri" in the_finding(examine(server, STANDIN_GPUS=0))


def test_device_files_that_the_user_cannot_open(server):
    # Root may open anything, so the permission is stood in for.
    deny = "os.access = lambda path, mode: not path.endswith('/dev/kfd')"
    text = the_finding(examine(server, deny, STANDIN_GPUS=0))
    assert text.startswith("fault: This user cannot read and write /dev/kfd.")
    assert f"--group-add {(server.root / 'dev/kfd').stat().st_gid}" in text


@pytest.mark.parametrize(
    ("env", "check", "words"),
    [
        ({"NCCL4PY_BACKEND": "gpu"}, "library", "fault: NCCL4PY_BACKEND is 'gpu'"),
        ({"NCCL4PY_TIMEOUT": "soon"}, "timeout", "fault: NCCL4PY_TIMEOUT is 'soon'"),
        (
            {"STANDIN_RCCL": 22606},
            "rccl-version",
            "came with RCCL 2.27.7, but the library is 2.26.6",
        ),
        (
            {"STANDIN_GPUS": 0},
            "no-device",
            "fault: The GPU runtime finds no GPU. Fix: run rocminfo",
        ),
        ({"STANDIN_GPUS": 0, "HIP_VISIBLE_DEVICES": ""}, "no-device", "unset HIP_VISIBLE_DEVICES"),
        ({"ROCR_VISIBLE_DEVICES": "0,2"}, "visible-devices", "ROCR_VISIBLE_DEVICES names 2"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-ff"}, "visible-devices", "names GPU-ff"),
        (
            {"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"},
            "visible-devices",
            "the 1 that ROCR_VISIBLE_DEVICES leaves. Fix: unset CUDA_VISIBLE_DEVICES",
        ),
        ({"HIP_VISIBLE_DEVICES": "0, 1"}, "visible-devices", "names  1, which is ignored"),
        ({"HIP_VISIBLE_DEVICES": "7,0"}, "visible-devices", "names 7,0, which is ignored"),
        (
            {"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "7"},
            "ignored-devices",
            "CUDA_VISIBLE_DEVICES chooses no GPU here",
        ),
        ({"RANK": 3, "WORLD_SIZE": 2}, "launcher", "fault: Communicator.from_env() will fail"),
        ({"GPU_DEVICE_ORDINAL": "7"}, "ignored-devices", "note: GPU_DEVICE_ORDINAL chooses no"),
        ({"NCCL4PY_ALLOW_HOST_MEMORY": "maybe"}, "setting", "fault: NCCL4PY_ALLOW_HOST_MEMORY is"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "interface", "fault: NCCL_SOCKET_IFNAME=ib leaves none"),
        ({"NCCL_SOCKET_IFNAME": "=eth"}, "interface", "docker0, eth0, lo"),
        ({"NCCL_SOCKET_IFNAME": "^d,e,l"}, "interface", "docker0, eth0, lo"),
        ({"STANDIN_SHM_MIB": 64}, "shm-size", "warning: /dev/shm has 64 MiB free"),
        ({"STANDIN_MEMLOCK": 65536}, "memlock", "64 KiB"),
        ({"NCCL_DEBUG": "1"}, "debug-level", "export NCCL_DEBUG=WARN"),
        ({"NCCL_COMM_ID": "localhost:1"}, "comm-id", "unset NCCL_COMM_ID"),
        ({"NCCL_CUMEM_ENABLE": None}, "cumem", "export NCCL_CUMEM_ENABLE=1"),
    ],
)
def test_one_thing_wrong_gives_one_finding(server, env, check, words):
    found = findings(examine(server, **env))
    assert list(found) == [check]
    assert words in found[check]


def test_the_note_on_cumem_names_the_device_api_where_rccl_has_it(server):
    assert "device API" not in findings(examine(server, NCCL_CUMEM_ENABLE=None))["cumem"]
    source = (
        server.standins / f"{RCCL}.c"
    ).read_text() + "int ncclDevCommCreate(void) { return 5; }"
    folder = server.root / "opt/rocm/lib"
    compile_library(source, folder / RCCL, str(folder / HIP), "-Wl,-rpath,$ORIGIN", soname=RCCL)
    note = findings(examine(server, NCCL_CUMEM_ENABLE=None))["cumem"]
    assert "the device API are off" in note and "export NCCL_CUMEM_ENABLE=1" in note


def test_sound_settings_give_no_finding(server):
    report = examine(
        server,
        ROCR_VISIBLE_DEVICES="gpu-000000000000ABC2, 0",
        HIP_VISIBLE_DEVICES="1",
        CUDA_VISIBLE_DEVICES="1",
        NCCL_SOCKET_IFNAME="^=lo,docker0",
        NCCL_DEBUG="info",
        NCCL_IB_HCA="mlx5",
        NCCL_ENCRYPTION_PSK="not for the report",
    )
    assert report["findings"] == []
    assert report["settings"]["NCCL_IB_HCA"] == {"value": "mlx5", "source": "environment"}
    assert "not for the report" not in json.dumps(report)


def test_every_installed_copy_is_shown(server):
    site = server.add_rccl("site/lib")
    text = server.run(DOCTOR, LD_LIBRARY_PATH=os.path.dirname(site)).stdout
    assert f"Installed {site}, on LD_LIBRARY_PATH" in text
    assert f"{server.root}/opt/rocm/lib/{RCCL}, under /opt/rocm" in text


def test_wsl_needs_no_kfd(laptop):
    laptop.write("dev/dxg")
    laptop.add_pci_gpu("0x030000")
    laptop.add_rccl("opt/rocm/lib")
    install(laptop, "hip_python", "10.0.0.0.1.2")
    report = examine(laptop, STANDIN_GPUS=1)
    assert (report["backend"], report["findings"]) == ("rccl", [])


def test_kernel_settings(server):
    server.write("proc/cmdline", "ro amd_iommu=pt\n")
    server.write("proc/sys/kernel/numa_balancing", "1\n")
    assert list(findings(examine(server))) == ["iommu", "numa-balancing"]
    server.write("proc/cpuinfo", "flags : fpu hypervisor avx\n")
    assert list(findings(examine(server))) == ["numa-balancing"]


def test_shared_memory_and_network(server):
    (server.root / "dev/shm").rmdir()
    for adapter in ("ib0", "ib1"):
        server.write(f"sys/class/net/{adapter}/operstate", "up\n")
    server.write("sys/class/infiniband/mlx5_0/node_type")
    found = findings(examine(server, STANDIN_MEMLOCK=65536))
    assert found["shm-access"].startswith("fault")
    assert found["memlock"].startswith("warning")
    assert "one of ib0, ib1;" in found["interface-choice"]


def test_a_system_that_lets_ranks_share_no_page():
    done = launch(
        "sh", "-c", 'ulimit -f 1024; exec "$@"', "sh", *NCCL4PY, "doctor", "--json", status=None
    )
    assert findings(json.loads(done.stdout))["shared-page"].startswith("warning")


def test_configuration_files_supply_variables(server):
    home = pwd.getpwuid(os.getuid()).pw_dir.lstrip("/")  # This release does not go by HOME.
    own = server.write(
        f"{home}/.rccl.conf", "# NCCL_DEBUG=1\nNCCL_COMM_BLOCKING=1\nNCCL_IB_HCA=a\n"
    )
    shared = server.write("etc/rccl.conf", "NCCL_COMM_BLOCKING=0\nNCCL_SOCKET_IFNAME=eth\n")
    report = examine(server, NCCL_IB_HCA="b")
    assert the_finding(report).endswith(f"remove NCCL_COMM_BLOCKING from {own}")
    assert report["settings"]["NCCL_SOCKET_IFNAME"]["source"] == str(shared)
    assert report["settings"]["NCCL_IB_HCA"]["value"] == "b"


@pytest.mark.parametrize(
    ("line", "value", "words"),
    [
        ("NCCL_IB_HCA=a\r\n", "a\r", "carriage return"),
        ("\ufeffNCCL_IB_HCA=a\n", None, r"takes '\ufeffNCCL_IB_HCA' for the name"),
        ("export NCCL_IB_HCA=a\n", None, "takes 'export NCCL_IB_HCA' for the name"),
        ("NCCL_IB_HCA = a\n", None, "write it as NCCL_IB_HCA=VALUE"),
        ('NCCL_IB_HCA="a"\n', '"a"', "quotes"),
        ("NCCL_IB_HCA=a # the first\n", "a # the first", "comment"),
    ],
)
def test_a_file_is_read_as_rccl_reads_it(server, line, value, words):
    file = server.write("rccl.conf")
    file.write_bytes(f"{line}  # NCCL_DEBUG=1\n".encode())
    report = examine(server, NCCL_CONF_FILE=file)
    assert report["settings"].get("NCCL_IB_HCA", {}).get("value") == value
    assert words in the_finding(report) and f"Line 1 of {file}" in the_finding(report)


def test_a_file_from_windows_is_mended_by_the_remedy_or_by_a_later_rccl(server):
    file = server.write("etc/rccl.conf")
    file.write_bytes(b"NCCL_SOCKET_IFNAME=eth0\r\n")
    later = examine(server, STANDIN_HIP=71526333, STANDIN_RCCL=23004)
    assert not findings(later).keys() & {"interface", "conf-file"}
    found = findings(examine(server))
    assert list(found) == ["interface", "conf-file"]
    subprocess.run(found["conf-file"].partition("Fix: ")[2], shell=True, check=True)
    assert examine(server)["findings"] == []


@pytest.mark.parametrize(
    ("target", "firmware", "hip", "rccl", "wanted"),
    [
        (90402, 176, 70253211, 22707, True),
        (90402, 177, 60443483, 22203, True),
        (90402, 177, 60443484, 22203, False),
        (90500, 23, 70253211, 22707, True),
        (90500, 24, 70253211, 22707, False),
        (90010, 90, 70253211, 22707, False),
        (90010, 90, 71361040, 22803, True),
        (110000, 90, 60342134, 22606, True),
    ],
)
def test_scratch_reclaim(laptop, target, firmware, hip, rccl, wanted):
    laptop.add_gpu(target, firmware)
    laptop.add_rccl("opt/rocm/lib")
    found = findings(examine(laptop, STANDIN_HIP=hip, STANDIN_RCCL=rccl))
    assert ("scratch-reclaim" in found) == wanted


def test_the_remedies_for_an_old_release_work(server):
    with open(server.root / "opt/rocm/lib" / RCCL, "ab") as library:
        library.write(b'Missing "HSA_FORCE_FINE_GRAIN_PCIE=1"')
    server.env |= {"STANDIN_RCCL": 22203, "STANDIN_HIP": 60443482}
    report = examine(server)
    found = findings(report)
    assert report["versions_agree"] is False
    assert "an installation of ROCm 7.2.2" in found["rocm-version"]
    assert found["hip-python-version"].endswith("pip install 'hip-python==6.4.*'")
    for check in ("scratch-reclaim", "fine-grain", "msccl"):
        name, value = found[check].partition("Fix: export ")[2].partition(",")[0].split("=")
        server.env[name] = value
    server.write("opt/rocm/.info/version", "6.4.1\n")
    install(server, "hip_python", "6.4.4.555.40")
    assert examine(server)["findings"] == []


@pytest.mark.parametrize(
    ("rocm", "hip", "rccl"), [("10.0.0", 71526333, 23004), ("10.1.0", 71626385, 23007)]
)
def test_hip_7_belongs_with_rocm_10(server, rocm, hip, rccl):
    server.add_rccl(f"{SITE}/_rocm_sdk_libraries/lib")
    install(server, "rocm_sdk_core", rocm)
    install(server, "hip_python", "10.0.0.0.1.2")
    report = examine(server, STANDIN_HIP=hip, STANDIN_RCCL=rccl)
    assert (report["versions"]["rocm"], report["versions_agree"]) == (rocm, True)


def test_an_unknown_release_is_no_finding_but_an_unsupported_one_is(server):
    report = examine(server, STANDIN_HIP=990000001, STANDIN_RCCL=29900)
    assert (report["versions_agree"], report["findings"]) == (None, [])
    assert "old-rccl" in findings(examine(server, STANDIN_HIP=50731921, STANDIN_RCCL=21304))


def test_two_runtimes_in_the_process_are_a_fault(server):
    other = compile_library("", server.root / "old/libamdhip64.so", soname="libamdhip64.so")
    text = the_finding(examine(server, f"ctypes.CDLL({str(other)!r})"))
    assert text.startswith("fault: The process has more than one HIP runtime")
    assert str(other) in text


def test_the_runtime_that_torch_would_add_is_foreseen(server):
    torch_rccl = server.add_rccl(f"{SITE}/torch/lib", "librccl.so")
    assert examine(server)["findings"] == []
    report = examine(server, NCCL_LIBRARY=server.root / "opt/rocm/lib" / RCCL)
    assert the_finding(report).endswith(f"Fix: export NCCL_LIBRARY={torch_rccl}")


def test_the_manual_lists_every_check():
    page = ROOT / "docs/troubleshooting.md"
    if not page.exists():
        pytest.skip("the manual is not here")
    rows = page.read_text().partition("| Check |")[2].splitlines()
    listed = {name for row in rows for name in re.findall(r"`(.+?)`", row.partition(" | ")[0])}
    source = ast.parse("".join(map(inspect.getsource, [software, system, unused])))
    place = {"Finding": 1, "Unused": 0}
    calls = [node for node in ast.walk(source) if isinstance(node, ast.Call)]
    names = [call.args[place[name]] for call in calls if (name := ast.unparse(call.func)) in place]
    checks = {name.value for name in names if isinstance(name, ast.Constant)}
    assert checks == {name for name in listed if name.islower() and "/" not in name}
