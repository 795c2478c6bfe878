"""Finding and opening what the user gave: a run, a checkpoint or a folder."""
