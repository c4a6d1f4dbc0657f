"""Sort once, count every threshold. This layer sees only clean NumPy arrays."""
