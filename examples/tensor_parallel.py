"""Train a small transformer whose layers are cut across the ranks, eagerly and as one graph.

At every step, the loss and each gradient must be what one process gets from the whole model.

python -m nccl run -n 2 examples/tensor_parallel.py [COMPILER_BACKEND]
"""

import sys

import torch
import torch.nn.functional as F

import nccl.core as nccl

WORDS, WIDTH, HEAD, LAYERS, STEPS = 32, 32, 8, 2, 5
# Each layer's weights, with the axis along which the ranks share them, if any.
LAYER = {
    "attention_norm": ((WIDTH,), None),
    "qkv": ((3 * WIDTH, WIDTH), 0),
    "out": ((WIDTH, WIDTH), 1),
    "mlp_norm": ((WIDTH,), None),
    "up": ((4 * WIDTH, WIDTH), 0),
    "down": ((WIDTH, 4 * WIDTH), 1),
}
WEIGHTS = {"embedding": ((WORDS, WIDTH), None)} | {
    f"{layer}.{name}": each for layer in range(LAYERS) for name, each in LAYER.items()
}


def loss_of(w, tokens, comm=None):
    """The loss in predicting each next token. With `comm`, `w` is this rank's share."""

    def enter(x, norm):
        x = F.layer_norm(x, (WIDTH,), norm)
        return x if comm is None else nccl.torch.allreduce_backward(comm, x)

    def leave(x):
        return x if comm is None else nccl.torch.allreduce_forward(comm, x)

    x = F.embedding(tokens[:, :-1], w["embedding"])
    for i in range(LAYERS):
        qkv = F.linear(enter(x, w[f"{i}.attention_norm"]), w[f"{i}.qkv"])
        q, k, v = qkv.unflatten(-1, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + leave(F.linear(heads.transpose(1, 2).flatten(2), w[f"{i}.out"]))
        hidden = F.gelu(F.linear(enter(x, w[f"{i}.mlp_norm"]), w[f"{i}.up"]))
        x = x + leave(F.linear(hidden, w[f"{i}.down"]))
    return F.cross_entropy(F.linear(x, w["embedding"]).flatten(0, 1), tokens[:, 1:].flatten())


def train(loss_of, weights, tokens, comm=None):
    """Each step's loss and gradients."""
    weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
    for _ in range(STEPS):
        loss = loss_of(weights, tokens, comm)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        yield loss.item(), dict(zip(weights, gradients, strict=True))
        with torch.no_grad():
            for weight, gradient in zip(weights.values(), gradients, strict=True):
                weight -= 0.1 * gradient


def share(tensors, comm):
    """This rank's part of each weight, or of its gradient."""
    return {
        name: tensors[name] if axis is None else tensors[name].chunk(comm.nranks, axis)[comm.rank]
        for name, (_, axis) in WEIGHTS.items()
    }


with nccl.Communicator.from_env() as comm:
    if WIDTH // HEAD % comm.nranks:
        sys.exit(f"the ranks cannot share {WIDTH // HEAD} heads equally: start 1, 2 or 4")
    device = "cpu" if nccl.backend() == "host" else "cuda"
    torch.manual_seed(0)  # Every rank starts from the same model and data.
    weights = {
        name: (torch.ones(shape) if "norm" in name else 0.1 * torch.randn(shape)).to(device)
        for name, (shape, _) in WEIGHTS.items()
    }
    tokens = torch.randint(WORDS, (4, 17)).to(device)
    alone = list(train(loss_of, weights, tokens))

    backend = sys.argv[1] if len(sys.argv) > 1 else "inductor"
    one_graph = torch.compile(loss_of, fullgraph=True, backend=backend)
    for mode, function in ("eager", loss_of), (f"one graph by {backend}", one_graph):
        together = train(function, share(weights, comm), tokens, comm)
        for got, (loss, gradients) in zip(together, alone, strict=True):
            torch.testing.assert_close(got, (loss, share(gradients, comm)), rtol=1e-4, atol=1e-6)
        if comm.rank == 0:
            losses = f"loss {alone[0][0]:.3f} to {got[0]:.3f}"
            print(f"{mode}: {comm.nranks} ranks match one process, {losses}")
