"""Which device has each part of a model and of its context, and what fits there."""
