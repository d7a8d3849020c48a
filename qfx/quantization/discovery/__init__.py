"""Finds the parameters that are matmul weights, from module types (roles.py) or by tracing a call (usage.py)."""
