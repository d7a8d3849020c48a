"""Recognizes and converts other libraries' objects. It imports an optional library only after the user has."""
