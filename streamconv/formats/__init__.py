"""Bytes to records and back. Nothing here knows the model."""
