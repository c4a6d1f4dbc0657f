"""Exact evaluation of more rows than one process can hold."""
