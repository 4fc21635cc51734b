"""The CPU kernels. Arguments are addresses and counts that Python has already checked.

Every output has one order of float operations, whichever task, tile or tail computes it. That is
what keeps results independent of the batch and of the thread count.
"""
