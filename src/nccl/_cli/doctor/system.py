"""Checks of the machine: devices, kernel settings, shared memory, network and variables."""

from __future__ import annotations

import grp
import os
import resource
import shlex
from collections.abc import Iterator

from nccl import _faults, _library, _pages, _settings
from nccl._cli.doctor import files
from nccl._cli.doctor.facts import FILTERS, Facts
from nccl._cli.doctor.findings import Finding
from nccl._cli.doctor.probe import probe
from nccl._errors import NcclInvalid
from nccl._launch import diagnosis
from nccl._library import unused
from nccl._library.places import entries, machine_text, on_machine, pci_gpus, under_wsl

_SHM_WANTED = 2**30
_DEBUG_LEVELS = ("NONE", "VERSION", "WARN", "ERROR", "INFO", "ABORT", "TRACE")


def check(facts: Facts) -> Iterator[Finding]:
    yield from _own_settings(facts)
    for severity, message, remedy in diagnosis.check():
        yield Finding(severity, "launcher", message, remedy)
    for message, remedy in files.slips(facts.lines):
        yield Finding("warning", "conf-file", message, remedy)
    yield from _driver(facts)
    yield from _shared_memory(facts)
    yield from _shared_page()
    if facts.probe.backend == "host":
        return
    faults = list(_device_files(facts))
    yield from faults
    yield from _visible_devices(facts, explained=bool(faults))
    if facts.gpus:
        yield from _kernel()
        yield from _scratch_reclaim(facts)
    if facts.probe.backend == "rccl":
        yield from _sharing_memory(facts)
        yield from _fine_grain(facts)
        yield from _locked_memory()
        yield from _interface(facts)
        yield from _variables(facts)


def _own_settings(facts: Facts) -> Iterator[Finding]:
    for name, read in _settings.READERS.items():
        try:
            read()
        except NcclInvalid as error:
            if name == "NCCL4PY_TIMEOUT":
                yield Finding("fault", "timeout", error.msg, f"unset {name}")
            elif name != "NCCL4PY_BACKEND":  # which the search for the library reports
                yield Finding("fault", "setting", error.msg, f"unset {name}")
        else:
            if read is _settings.host_memory_allowed and read():
                yield from _host_memory(facts)


def _host_memory(facts: Facts) -> Iterator[Finding]:
    if facts.probe.reaches_host_memory is False:
        yield Finding(
            "warning",
            "host-memory",
            "NCCL4PY_ALLOW_HOST_MEMORY lets CPU arrays through, but this GPU cannot reach them.",
            "export HSA_XNACK=1, if the GPU has XNACK; or unset NCCL4PY_ALLOW_HOST_MEMORY",
        )


def _driver(facts: Facts) -> Iterator[Finding]:
    if facts.probe.unused or os.path.exists(on_machine("/dev/kfd")) or under_wsl():
        return
    for address in list(pci_gpus())[:1]:
        yield Finding(
            "note" if facts.probe.backend == "host" else "warning",
            "no-kfd",
            f"There is an AMD GPU at PCI address {address}, but no /dev/kfd to reach it by.",
            unused.driver_command(),
        )


def _device_files(facts: Facts) -> Iterator[Finding]:
    if not os.path.exists(on_machine("/dev/kfd")):
        return
    nodes = [gpu.render_node for gpu in facts.gpus if gpu.render_node]
    # A container or a batch job may be given only some of the GPUs.
    present = [node for node in nodes if os.path.exists(on_machine(node))]
    if nodes and not present:
        message = f"/dev/kfd is there, but not the GPU's {nodes[0]}."
        yield Finding("fault", "device-missing", message, unused.CONTAINER_DEVICES)
    denied: dict[int, list[str]] = {}
    for node in ["/dev/kfd", *present]:
        if not os.access(on_machine(node), os.R_OK | os.W_OK):
            denied.setdefault(os.stat(on_machine(node)).st_gid, []).append(node)
    for group, paths in denied.items():
        remedy = f"start the container with --group-add {group}"
        if name := next((each.gr_name for each in grp.getgrall() if each.gr_gid == group), None):
            join = f'sudo usermod -aG {shlex.quote(name)} "$USER"'
            remedy = f"{join}, then log in again; or {remedy}"
        yield Finding(
            "warning" if facts.probe.device_count else "fault",
            "device-access",
            f"This user cannot read and write {', '.join(paths)}.",
            remedy,
        )


def _usable_prefix(items: list[str], uuids: list[str], lenient: bool) -> list[str]:
    """The UUIDs of the GPUs that the items choose. The runtimes stop at the first bad item."""
    chosen = []
    for item in items:
        # HSA takes spaces and either case, and HIP neither.
        name = item.strip().upper() if lenient else item
        names = [uuid.upper() if lenient else uuid for uuid in uuids]
        matches = [
            uuids[index]
            for index, uuid in enumerate(names)
            if name == str(index) or (name.startswith("GPU-") and uuid.startswith(name))
        ]
        if not matches:
            break
        chosen.append(matches[0])
    return chosen


def _visible_devices(facts: Facts, *, explained: bool) -> Iterator[Finding]:
    hsa, hip, cuda = FILTERS
    filters = [name for name in FILTERS if name in facts.settings]
    ignored = ["GPU_DEVICE_ORDINAL"] * ("GPU_DEVICE_ORDINAL" in facts.settings)
    if hip in filters and cuda in filters:
        filters.remove(cuda)
        ignored += [cuda] * (facts.setting(cuda) != facts.setting(hip))
    for name in ignored:
        message = f"{name} chooses no GPU here: HIP goes by {hip}."
        yield Finding("note", "ignored-devices", message, f"unset {name}")
    left = [gpu.uuid or "" for gpu in facts.gpus]
    among = f"machine's {len(left)}"
    for name in filters if facts.gpus else ():
        items = facts.settings[name].value.rstrip(",").split(",")
        left = _usable_prefix(items, left, lenient=name == hsa)
        if unusable := ",".join(items[len(left) :]):
            yield Finding(
                "warning",
                "visible-devices",
                f"{name} names {unusable}, which is ignored: the list ends at its first item that "
                f"is no GPU's number or UUID, and GPUs count from 0 among the {among}.",
                f"unset {name}",
            )
        among = f"{len(left)} that {hsa} leaves"
    if facts.probe.device_count == 0 and not explained:
        if filters:
            remedy = f"unset {' '.join(filters)}"
        elif facts.gpus:
            remedy = "run rocminfo, and install a ROCm release that supports this GPU and driver"
        else:
            remedy = "export NCCL4PY_BACKEND=host, to work on CPU memory"
        yield Finding("fault", "no-device", "The GPU runtime finds no GPU.", remedy)


def _kernel() -> Iterator[Finding]:
    command_line = machine_text("/proc/cmdline").split()
    exempt = "cray" in machine_text("/proc/version") or (
        "hypervisor" in machine_text("/proc/cpuinfo").split()
    )
    if command_line and "iommu=pt" not in command_line and not exempt:
        yield Finding(
            "warning",
            "iommu",
            "The kernel was started without iommu=pt, so transfers between GPUs can hang.",
            "sudo grubby --update-kernel=ALL --args=iommu=pt (on Debian and Ubuntu, add it to "
            "/etc/default/grub and run sudo update-grub), then reboot",
        )
    if machine_text("/proc/sys/kernel/numa_balancing") == "1":
        message = "Automatic NUMA balancing is on, which makes RCCL's speed uneven."
        yield Finding("warning", "numa-balancing", message, "sudo sysctl kernel.numa_balancing=0")


def _scratch_reclaim(facts: Facts) -> Iterator[Finding]:
    if facts.setting("HSA_NO_SCRATCH_RECLAIM") == "1" or not facts.hip:
        return
    for gpu in facts.gpus:
        if _faults.wants_scratch_kept(facts.stack(gpu.architecture), gpu.firmware or 0):
            required = _faults.SCRATCH_SETTING_REQUIRED.affects(facts.stack(gpu.architecture))
            refused = required and facts.probe.start_error
            yield Finding(
                "fault" if refused else "warning",
                "scratch-reclaim",
                f"RCCL {'will not start' if refused else 'loses speed'} on {gpu.architecture} "
                f"with this HIP and firmware {gpu.firmware} unless scratch memory is kept.",
                "export HSA_NO_SCRATCH_RECLAIM=1, before the program starts",
            )
            return


def _sharing_memory(facts: Facts) -> Iterator[Finding]:
    if facts.probe.exports_memory is not False:
        return
    # Which way the runtime must ask depends on whether the driver is AMD's or the kernel's own.
    name = "HSA_ENABLE_IPC_MODE_LEGACY"
    others = (value for value in "01" if value != facts.setting(name))
    working = next((value for value in others if probe({name: value}).exports_memory), None)
    yield Finding(
        "fault" if (facts.probe.device_count or 0) > 1 else "warning",
        "ipc",
        "HIP cannot share GPU memory with another process, which ranks on one machine need.",
        f"export {name}={working}" if working else "export NCCL_P2P_DISABLE=1, which is slower",
    )


def _fine_grain(facts: Facts) -> Iterator[Finding]:
    if facts.setting("HSA_FORCE_FINE_GRAIN_PCIE") == "1" or not facts.probe.path:
        return
    # Only a build that needs the variable holds RCCL's warning about it.
    if _library.holds_text(facts.probe.path, 'Missing "HSA_FORCE_FINE_GRAIN_PCIE=1"'):
        message = "This RCCL was built without uncached memory, so it can hang over PCIe."
        yield Finding("warning", "fine-grain", message, "export HSA_FORCE_FINE_GRAIN_PCIE=1")


def _shared_memory(facts: Facts) -> Iterator[Finding]:
    folder = on_machine("/dev/shm")
    if not os.access(folder, os.W_OK):
        yield Finding(
            "fault",
            "shm-access",
            "Ranks share memory through /dev/shm, which is missing or not writable.",
            "sudo mount -t tmpfs -o mode=1777 tmpfs /dev/shm",
        )
        return
    usage = os.statvfs(folder)
    free = usage.f_bavail * usage.f_frsize
    # The host backend gets by in a container's default 64 MiB, of which others may hold some.
    wanted = 32 * 2**20 if facts.probe.backend == "host" else _SHM_WANTED
    if usage.f_blocks and free < wanted:  # A tmpfs with no limit reports no blocks.
        remedy = "sudo mount -o remount,size=8G /dev/shm; or start the container with --ipc=host"
        if any(name.startswith("nccl-") for name in entries(folder)):
            remedy += "; if no job is running, rm /dev/shm/nccl-*"
        message = f"/dev/shm has {free >> 20} MiB free, and {wanted >> 20} MiB is advised."
        yield Finding("warning", "shm-size", message, remedy)


def _shared_page() -> Iterator[Finding]:
    if error := _pages.obstacle():
        yield Finding(
            "warning",
            "shared-page",
            f"Ranks cannot share a page of memory here ({error}). Jobs will run, but ranks that "
            "differ or die are noticed late or not at all, and `status` may show nothing.",
            "allow memfd_create, Unix sockets, /proc and `ulimit -f unlimited`; or export "
            "NCCL4PY_CHECK=1",
        )


def _locked_memory() -> Iterator[Finding]:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit != resource.RLIM_INFINITY:
        # It is the network adapters that need locked memory.
        yield Finding(
            "warning" if entries(on_machine("/sys/class/infiniband")) else "note",
            "memlock",
            f"Locked memory is limited to {limit >> 10} KiB, which can be too little for RDMA.",
            "ulimit -l unlimited; or start the container with --ulimit memlock=-1",
        )


def _interface(facts: Facts) -> Iterator[Finding]:
    present = entries(on_machine("/sys/class/net"))
    wanted = facts.setting("NCCL_SOCKET_IFNAME")
    if not present:
        return
    if wanted:
        # The syntax is [^][=]name,name: ^ excludes, and = compares whole names, not beginnings.
        exclude, exact = wanted.startswith("^"), wanted.removeprefix("^").startswith("=")
        names = tuple(filter(None, wanted.removeprefix("^").removeprefix("=").split(",")))
        listed = [name in names if exact else name.startswith(names) for name in present]
        if all(is_listed == exclude for is_listed in listed):
            yield Finding(
                "fault",
                "interface",
                f"NCCL_SOCKET_IFNAME={wanted} leaves none of {', '.join(present)}.",
                "set NCCL_SOCKET_IFNAME to one of them, or unset it",
            )
        return
    candidates = [name for name in present if name.startswith("ib")] or [
        name for name in present if not name.startswith(("docker", "lo"))
    ]
    if len(candidates) > 1 and not facts.setting("NCCL_COMM_ID"):
        yield Finding(
            "note",
            "interface-choice",
            f"RCCL will take one of {', '.join(candidates[:6])}{', ...' * (len(candidates) > 6)}; "
            "if other machines cannot reach that one, init hangs.",
            "export NCCL_SOCKET_IFNAME=NAME, with the interface that the machines share",
        )


def _variables(facts: Facts) -> Iterator[Finding]:
    crashes = facts.probe.version_code in _faults.SPLIT_WITH_MSCCL.versions
    if crashes and facts.setting("RCCL_MSCCL_ENABLE") != "0":
        message = "In ROCm 6.4, splitting a communicator can crash while MSCCL is on."
        yield Finding("warning", "msccl", message, "export RCCL_MSCCL_ENABLE=0")
    on_rdna4 = any(map(_faults.hangs_with_low_latency, map(facts.stack, facts.probe.architectures)))
    if on_rdna4 and len(facts.probe.architectures) > 1 and not facts.setting("NCCL_PROTO"):
        message = "Users report that small collectives between gfx12 GPUs hang from ROCm 7.2."
        yield Finding("warning", "protocol", message, "export NCCL_PROTO=Simple")
    level = facts.setting("NCCL_DEBUG")
    if level and level.upper() not in _DEBUG_LEVELS:
        message = f"NCCL_DEBUG={level} is no level that RCCL knows."
        yield Finding("note", "debug-level", message, "export NCCL_DEBUG=WARN (or VERSION, INFO)")
    if facts.setting("NCCL_COMM_BLOCKING"):
        message = "NCCL_COMM_BLOCKING overrides the mode that programs ask for."
        yield Finding("warning", "comm-blocking", message, _unset(facts, "NCCL_COMM_BLOCKING"))
    if facts.setting("NCCL_COMM_ID"):
        message = "NCCL_COMM_ID gives every unique id one address, which must be rank 0's."
        yield Finding("note", "comm-id", message, _unset(facts, "NCCL_COMM_ID"))
    needs_cumem = any(gpu.architecture != "gfx1250" for gpu in facts.gpus)
    has_windows = facts.probe.features.get("windows")
    if has_windows and needs_cumem and facts.setting("NCCL_CUMEM_ENABLE") != "1":
        also = " and the device API" if facts.probe.features.get("device_api") else ""
        message = f"Symmetric windows{also} are off; other calls do not need them."
        yield Finding("note", "cumem", message, "export NCCL_CUMEM_ENABLE=1")


def _unset(facts: Facts, name: str) -> str:
    source = facts.settings[name].source
    return f"unset {name}" if source == "environment" else f"remove {name} from {source}"
