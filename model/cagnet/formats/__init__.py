"""One module for each annotation format, with its reader and its writer."""
