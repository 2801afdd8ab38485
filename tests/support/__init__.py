"""What the tests share: ranks, fresh processes, array libraries and stand-in C libraries."""
