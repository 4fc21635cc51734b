"""Placing a graph's nodes on backends, and its temporaries in memory."""
