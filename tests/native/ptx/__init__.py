"""Runs and checks the PTX that nvcc makes of the kernels."""
