"""The parts of the encoder. A lane is a row of the matrix, so each chooses its own scales with no branches."""
