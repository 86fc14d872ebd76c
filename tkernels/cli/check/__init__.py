"""The parts of `tkernels check`."""
