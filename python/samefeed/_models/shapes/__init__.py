"""Chooses the shape of each input of a model.

`ranks` and `survey` read what the graph and the `conventions` say of each dimension. `batch` finds
the batch axis, `guesses` gives each dimension a first size, and `repair` changes those that the
graph refuses.
"""
