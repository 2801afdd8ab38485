"""The methods of `Communicator` that are not compiled, by subject."""
