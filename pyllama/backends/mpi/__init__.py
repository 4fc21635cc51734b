"""The other ranks of an MPI job, as devices. Rank 0 builds the graphs, and each other rank runs its part of them."""
