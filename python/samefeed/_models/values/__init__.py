"""Chooses the values of each input of a model."""

from samefeed._models.values.choosing import Choice, choose_values, role_shapes

__all__ = ["Choice", "choose_values", "role_shapes"]
