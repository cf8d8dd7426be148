"""The stream, written in NumPy from docs/stream.md.

It is the oracle for the native core, so it imports nothing from samefeed and shares no code with
it. It follows the page line by line, and is slow.
"""
