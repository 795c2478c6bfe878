"""Checks of a converted folder. They share no kernel with the converter, so as to catch its bugs."""
