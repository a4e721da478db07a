"""What `gateway doctor` checks. Nothing here changes the site, its devices or anything upstream."""
