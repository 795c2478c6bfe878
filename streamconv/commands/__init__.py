"""The four public functions, and the survey of a source that three of them share."""
