"""Profiles, and the clusters that they start."""
