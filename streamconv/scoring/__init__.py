"""The forward pass behind `streamconv score`."""
