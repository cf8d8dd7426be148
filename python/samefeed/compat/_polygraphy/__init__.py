"""The parts of `samefeed.compat.polygraphy`."""
