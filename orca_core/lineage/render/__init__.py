"""Lineage as text, diagrams and HTML."""
