"""Native code that only tests build."""
