"""A call of `map` or `submit`, as the flow's process and the workers both see it."""
