"""Bad input and floods, for a gateway that runs under a cap on its memory."""
