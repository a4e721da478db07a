"""Serial ports: lines of text, and the firmware bridge."""
