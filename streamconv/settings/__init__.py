"""The settings that shapes do not give: who states them, and whose word counts."""
