"""Through noise, kills and resets, no reading is wrong or repeated, and each missing one is accounted for."""
