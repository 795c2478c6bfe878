"""Bytes to named arrays, and named arrays to a layout of bytes. Nothing here knows the model."""
