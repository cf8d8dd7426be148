"""The parts of `samefeed.compat.neural_compressor`."""
