"""Reading from the site's own broker."""
