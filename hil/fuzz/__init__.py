"""Coverage-guided fuzzing of the parsers that read what devices and clients send."""
