"""The vocabulary that kernels are written in.

A kernel is a numba function that does the scalar work: loops, addresses and decisions. It calls
`@staged` routines for the vector work. A staged routine runs once, at compile time, on `Value`s that
stand for registers. Its Python loops and conditions are therefore unrolled and decided in advance;
`loop`, `when` and `cases` give those that happen at run time.
"""
