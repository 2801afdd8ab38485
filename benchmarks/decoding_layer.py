"""A decoding layer through `nccl.core.torch` and through torch's functional collectives.

python benchmarks/decoding_layer.py
python -m nccl run -n 2 benchmarks/decoding_layer.py

Each figure is the wall time for one layer of a stack, up to the end of the GPU's work, and is the
median of rounds in which all contenders take turns. The ranks must be on one machine. With no GPU,
the host backend runs against gloo.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F

import nccl.core as nccl

LAYERS, STEPS = 8, 20
WIDTH, HEAD, CACHED = 4096, 128, 256
SHARDS = 8  # The block has one rank's weights of a model that is cut this many ways.
OURS, THEIRS, FLOOR = "nccl.core.torch", "functional", "no collective"
Layer = Callable[[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]], torch.Tensor]


def bare_layer(device: str) -> Layer:
    """One all-reduce of a token's activations, between two kernels."""
    scale = torch.full((WIDTH,), 0.01, dtype=torch.bfloat16, device=device)
    return lambda x, allreduce: x + allreduce(x * scale)


def transformer_block(device: str) -> Layer:
    """Attention over a cache and a gated MLP for one token, each ended by an all-reduce."""

    def weight(*shape: int) -> torch.Tensor:
        return (torch.randn(shape) / 100).to(device, torch.bfloat16)

    own, hidden = WIDTH // SHARDS, 14336 // SHARDS
    query, out = weight(own, WIDTH), weight(WIDTH, own)
    up, down = weight(2 * hidden, WIDTH), weight(WIDTH, hidden)
    keys, values = weight(2, 1, own // HEAD, CACHED, HEAD)

    def block(x: torch.Tensor, allreduce: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        q = F.linear(F.rms_norm(x, (WIDTH,)), query).view(1, -1, 1, HEAD)
        heads = F.scaled_dot_product_attention(q, keys, values)
        x = x + allreduce(F.linear(heads.reshape(1, own), out))
        gate, y = F.linear(F.rms_norm(x, (WIDTH,)), up).chunk(2, -1)
        return x + allreduce(F.linear(F.silu(gate) * y, down))

    return block


def stack(layer: Layer, allreduce: Callable[[torch.Tensor], torch.Tensor]) -> Callable:
    def step(x: torch.Tensor) -> torch.Tensor:
        for _ in range(LAYERS):
            x = layer(x, allreduce)
        return x

    return step


def measure(comm: nccl.Communicator, steps: dict, x: torch.Tensor, rounds: int) -> dict[str, float]:
    """Microseconds for a layer of each contender."""
    results = {name: step(x) for name, step in steps.items()}
    torch.testing.assert_close(results[OURS], results[THEIRS], rtol=0.05, atol=0.05)
    drain = torch.cuda.synchronize if x.is_cuda else lambda: None
    timings: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)  # the same on every rank
    for _ in range(rounds):
        for name in order.sample(list(steps), len(steps)):
            steps[name](x)
            drain()
            comm.barrier()
            start = time.perf_counter()
            for _ in range(STEPS):
                steps[name](x)
            drain()
            timings[name].append((time.perf_counter() - start) / (STEPS * LAYERS) * 1e6)
    return {name: statistics.median(each) for name, each in timings.items()}


def compare(comm: nccl.Communicator, device: str, layers: list[str], rounds: int) -> None:
    contenders = {
        OURS: lambda x: nccl.torch.allreduce(comm, x),
        THEIRS: lambda x: functional.all_reduce(x, "sum", dist.group.WORLD),
        FLOOR: lambda x: x,
    }
    say = print if comm.rank == 0 else lambda *words: None
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    say(f"{comm.nranks} rank(s) on {where}, torch {torch.__version__}, {dist.get_backend()}")
    say(f"| Layer, µs | {' | '.join(contenders)} | Ratio |")
    for kind in layers:
        torch.manual_seed(0)
        layer = {"bare": bare_layer, "block": transformer_block}[kind](device)
        x = torch.randn(1, WIDTH).to(device, torch.bfloat16)
        for mode in "eager", "compiled":
            steps = {name: stack(layer, allreduce) for name, allreduce in contenders.items()}
            if mode == "compiled":
                torch.compiler.reset()
                steps = {name: torch.compile(step, fullgraph=True) for name, step in steps.items()}
            took = measure(comm, steps, x, rounds)
            figures = " | ".join(f"{each:.1f}" for each in took.values())
            say(f"| {kind}, {mode} | {figures} | {took[THEIRS] / took[OURS]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    kinds = ["bare", "block"]
    parser.add_argument("--layers", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)  # The ranks share the machine's cores.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with nccl.Communicator.from_env() as comm, tempfile.TemporaryDirectory() as folder:
        device, backend = ("cpu", "gloo") if nccl.backend() == "host" else ("cuda", "nccl")
        store = comm.broadcast_object(f"file://{folder}/store")
        dist.init_process_group(backend, store, rank=comm.rank, world_size=comm.nranks)
        with torch.no_grad():
            compare(comm, device, options.layers, options.rounds)
        dist.destroy_process_group()
        comm.barrier()


if __name__ == "__main__":
    main()
