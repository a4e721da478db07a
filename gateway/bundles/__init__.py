"""A model with all that is known about it, in one signed file; and the versions that a gateway keeps."""
