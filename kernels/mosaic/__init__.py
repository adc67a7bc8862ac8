"""The main loops and tiles of the Pallas kernels, for Hopper and for a TPU."""
