"""Writes a feed's batches in the forms that other tools read.

`batches` brings them to the host, `staging` makes the output appear whole or not at all, and
`writing` joins the two to a format. A new format is one file, and one line in `writing`.
"""

from samefeed._export.writing import FORMATS, export, write_batches

__all__ = ["FORMATS", "export", "write_batches"]
