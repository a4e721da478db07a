"""Cold data, on its way upstream."""
