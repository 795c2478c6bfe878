"""Checks of a converted model. They share no cast, transpose or reorder with the converter."""
