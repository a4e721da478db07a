"""Through splits, kills and lost disks, gateways go on deciding, and end alike with each event counted once."""
