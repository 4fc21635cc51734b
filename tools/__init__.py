"""The command-line tools: arguments and I/O only."""
