"""The sorted state, and one module for each family of questions that it answers."""
