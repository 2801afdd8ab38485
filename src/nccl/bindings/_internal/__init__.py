"""What `nccl.bindings` is made of. Only the exceptions in `utils` are public."""
