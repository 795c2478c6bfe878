"""The public functions, and what they share: options, finding and surveying a source, and writing a plan."""
