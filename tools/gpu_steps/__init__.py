"""The steps of gpu_check.py. They need only the standard library."""
