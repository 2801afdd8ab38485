"""The life of a communicator, from the call that makes it to the one that frees it."""
