"""The HTML reports, and the files that are written with them."""
