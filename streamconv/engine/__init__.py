"""Runs a plan inside fixed buffers."""
