"""The core as programs without Python, for aarch64 and for the sanitizers."""
