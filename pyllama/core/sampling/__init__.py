"""Samplers: each narrows or reweights the candidates for the next token, or picks one."""
