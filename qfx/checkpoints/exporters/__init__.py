"""Exporters to third-party checkpoint formats."""
