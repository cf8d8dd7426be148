"""Readers of file formats. They give NumPy arrays, and know nothing of sources or devices."""
