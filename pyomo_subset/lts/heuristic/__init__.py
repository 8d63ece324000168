"""The multistart concentration search."""
