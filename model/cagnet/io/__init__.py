"""Files, images and drawing. Nothing here imports torch."""
