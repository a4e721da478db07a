"""One module for each `format` whose messages are read part by part."""
