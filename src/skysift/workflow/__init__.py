"""Workflows: one file that describes some products, and runs that keep them up to date."""
