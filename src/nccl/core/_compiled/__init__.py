"""The hot path: describing buffers, checking calls and issuing them."""
