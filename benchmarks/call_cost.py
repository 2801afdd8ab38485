"""What one small call costs the host, from each way of making it, in one run on one library.

A call is an in-place all-reduce of 256 floats on one rank, for which a GPU library launches
nothing. A group is 1,000 sends and 1,000 receives of that size, from the rank to itself.
With no GPU the host backend serves, on NumPy arrays and CPU tensors.
"""

import argparse
import atexit
import ctypes
import importlib.machinery
import importlib.util
import json
import os
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from contenders import (
    Contender,
    Frameworks,
    of_the_frameworks,
    on_raw_pointers,
    through_core,
    with_safeguards,
)

OURS, UPSTREAM, PREVIOUS = "nccl.core", "nccl4py 0.7.0", "previous"
PROCESSES = 3
REPEATS = {
    "call": 5000,
    "group": 3,
    "slow call": 60,
    "graph": 60,
    "decoding layer": 300,
    "expert exchange": 150,
}
RATIOS = [
    (f"{UPSTREAM}, torch, null stream", f"{OURS}, torch, null stream"),
    (f"{UPSTREAM}, CuPy, null stream", f"{OURS}, CuPy, null stream"),
    ("torch.distributed", f"{OURS}, torch, current stream"),
    ("cupy.cuda.nccl", "nccl.bindings"),
    (f"{OURS}, torch, null stream", "C loop"),
    (f"{OURS}, timeout", "C loop"),
    (f"{OURS}, torch, side stream, no stream=", "C loop"),
    ("C loop, side stream, in order", "C loop"),
    (f"{OURS}, CuPy, explicit stream", "C loop"),
    ("nccl.bindings", "C loop"),
    ("an empty binding", "C loop"),
    *(
        (f"{OURS}, {kind}{stream}", f"{PREVIOUS}, {kind}{stream}")
        for kind in ("torch", "CuPy", "NumPy")
        for stream in (", null stream", "")
    ),
]
Results = dict[str, dict[str, float]]


def one_round(contenders: list[Contender], frameworks: Frameworks) -> list[tuple[str, str, float]]:
    """Microseconds for each contender's call or group."""
    timings = []
    # Whoever follows a pause or a large group finds the processor cold, so they take turns at it.
    for case, caller, run in random.sample(contenders, len(contenders)):
        run(REPEATS[case] // 3)
        frameworks.drain()
        start = time.perf_counter()
        run(REPEATS[case])
        timings.append((case, caller, (time.perf_counter() - start) / REPEATS[case] * 1e6))
        frameworks.drain()
    return timings


def chosen(contenders: list[Contender], options: argparse.Namespace) -> list[Contender]:
    return [each for each in contenders if re.search(options.only, each.caller)]


def serve(name: str, options: argparse.Namespace) -> None:
    """Run a round for each line of input. Another package of our name needs a process."""
    # Further down the path, our regular package would win over NVIDIA's namespace package.
    folder = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    spec = importlib.machinery.PathFinder.find_spec("nccl", [folder])
    if spec is None:
        raise SystemExit(f"{folder} has no package called nccl")
    sys.modules["nccl"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    import nccl.core as nccl

    frameworks = Frameworks(name == UPSTREAM or nccl.backend() != "host", not options.no_torch)
    comm = nccl.Communicator.init(1, 0, nccl.get_unique_id())
    contenders = chosen(through_core(name, comm, frameworks), options)
    for _ in sys.stdin:
        print("round", json.dumps(one_round(contenders, frameworks)), flush=True)
    comm.destroy()


def start_server(name: str, folder: str | Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-S", __file__, "--serve", name, *sys.argv[1:]],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def served_round(server: subprocess.Popen[str]) -> list[tuple[str, str, float]]:
    assert server.stdin and server.stdout
    print(file=server.stdin, flush=True)
    for line in server.stdout:
        if line.startswith("round "):
            return json.loads(line.removeprefix("round "))
    raise SystemExit("the other package did not run: see its error above")


def measure(options: argparse.Namespace, scratch: Path) -> Results:
    import nccl.core as nccl
    from nccl import bindings

    source = Path(__file__).with_suffix(".c")
    compiler = os.environ.get("CC", "cc").split()
    flags = ["-O2", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*compiler, *flags, source, "-o", scratch / "l.so"], check=True)
    loops = ctypes.CDLL(str(scratch / "l.so"))
    frameworks = Frameworks(nccl.backend() != "host", not options.no_torch)
    print(f"Library: {bindings.get_library_path()}, version code {bindings.get_version()}")
    with nccl.Communicator.init(1, 0, nccl.get_unique_id()) as comm:
        ours = through_core(OURS, comm, frameworks)
        # Calls are no longer compared on a communicator whose ptr has been taken.
        atexit.register((lent := comm.split(0)).destroy)
        contenders = on_raw_pointers(lent, frameworks, loops) + ours
        contenders += of_the_frameworks(frameworks) + with_safeguards(OURS, frameworks)
        contenders = chosen(contenders, options)
        if options.counts_in:
            return count_instructions(contenders, loops, Path(options.counts_in))
        folders = [(UPSTREAM, options.upstream)]
        if options.previous:
            # Processes differ by more than two builds do, so each build gets several, alike.
            here = Path(bindings.__file__).parents[2]
            folders += [(PREVIOUS, options.previous), (OURS, here)] * PROCESSES
            contenders = [each for each in contenders if each not in ours]
        servers = [start_server(name, folder) for name, folder in folders if folder]
        samples: dict[tuple[str, str], list[float]] = {}
        # Rounds alternate between the contenders, so that drift in the clock hits all alike.
        for _ in range(options.rounds):
            timings = [timing for server in servers for timing in served_round(server)]
            for case, caller, microseconds in one_round(contenders, frameworks) + timings:
                samples.setdefault((case, caller), []).append(microseconds)
        for server in servers:
            server.communicate()
    results: Results = {case: {} for case in REPEATS}
    for (case, caller), values in samples.items():
        results[case][caller] = statistics.median(values)
    return results


def count_instructions(contenders: list[Contender], loops: ctypes.CDLL, dumps: Path) -> Results:
    """Under callgrind, which writes a numbered file for each call of `counted`."""
    results: Results = {case: {} for case in REPEATS}
    for number, (case, caller, run) in enumerate(contenders, 1):
        run(1)
        loops.counted(ctypes.CFUNCTYPE(None)(lambda run=run, case=case: run(REPEATS[case])))
        total = re.search(r"^totals: (\d+)", Path(f"{dumps}.{number}").read_text(), re.MULTILINE)
        assert total
        results[case][caller] = int(total[1]) / REPEATS[case]
    return results


def report(results: Results, unit: str) -> None:
    for case, costs in results.items():
        if costs:
            print(f"\n{'One ' + case:<50}{unit:>14}{'/ least':>10}")
        for caller, cost in sorted(costs.items(), key=lambda item: item[1]):
            print(f"{caller:<50}{cost:>14.3f}{cost / min(costs.values()):>10.2f}")
    print()
    for case, costs in results.items():
        for slower, faster in RATIOS:
            if slower in costs and faster in costs:
                print(f"{costs[slower] / costs[faster]:6.2f}  {case}: ({slower}) / ({faster})")


def plot(calls: dict[str, float], file: str) -> None:
    import matplotlib.figure

    shown = {name: cost for name, cost in calls.items() if "explicit" not in name}
    names = sorted(shown, key=lambda name: -shown[name])
    figure = matplotlib.figure.Figure(figsize=(8, 0.32 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#c8372d" if name.startswith("nccl.") else "#9aa0a6" for name in names]
    bars = axes.barh(names, [shown[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_xlabel("Host time for one all-reduce, in µs (this package in red)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--upstream", metavar="FOLDER", help="NVIDIA's nccl4py, unpacked (GPU only)"
    )
    parser.add_argument("--previous", metavar="FOLDER", help="another build of this package")
    parser.add_argument("--only", metavar="REGEX", default="", help="time the callers that match")
    parser.add_argument("--rounds", type=int, default=31, help="the median is taken over these")
    parser.add_argument("--instructions", action="store_true", help="count them, with valgrind")
    parser.add_argument(
        "--at-most",
        type=float,
        metavar="RATIO",
        help="fail if nccl.core adds more to the C loop than RATIO times what nccl.bindings adds",
    )
    parser.add_argument("--no-torch", action="store_true", help="torch is slow under valgrind")
    parser.add_argument("--plot", metavar="FILE", help="draw the calls, with matplotlib")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--counts-in", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options)
    with tempfile.TemporaryDirectory() as scratch:
        if options.instructions and not options.counts_in:
            dumps = f"{scratch}/counts"
            tool = ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={dumps}"]
            tool.append("--instr-atstart=no")
            sys.exit(subprocess.call([*tool, sys.executable, *sys.argv, "--counts-in", dumps]))
        results = measure(options, Path(scratch))
    report(results, "instructions" if options.counts_in else "µs")
    if options.at_most:
        calls = results["call"]
        checked, plain = calls[f"{OURS}, NumPy, null stream"], calls["nccl.bindings"]
        ratio = (checked - calls["C loop"]) / (plain - calls["C loop"])
        print(f"{ratio:6.2f}  what {OURS} adds to the C loop / what nccl.bindings adds")
        if ratio > options.at_most:
            sys.exit(f"a call has become dearer: that ratio may be {options.at_most} at most")
    if options.plot:
        plot(results["call"], options.plot)


if __name__ == "__main__":
    main()
