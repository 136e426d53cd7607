"""The shipped weights. README.md beside this file is their model card."""
