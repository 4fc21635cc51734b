"""How a model writes reasoning, answers and tool calls: one description, which is learnt from its template."""
