"""Which rows a step takes.

`schedule` cuts an epoch into steps, `ranks` finds this process's share, and `progress` counts.
"""
