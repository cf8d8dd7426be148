"""Chooses the values of each input of a model.

`tracing` follows inputs to the operators that use them, and carries each operator's `demand` back.
The rules are the tables in `operators`, which ask a `site` about the `facts` around a node.
`settling` weighs a demand against the `conventions` for names, and `choosing` joins it all.
"""

from samefeed._models.values.choosing import Choice, choose_values
from samefeed._models.values.roles import role_shapes

__all__ = ["Choice", "choose_values", "role_shapes"]
