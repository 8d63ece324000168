"""The user's model, read once into indexed variables and constraints."""
