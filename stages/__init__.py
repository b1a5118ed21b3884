"""What a recipe can name."""
