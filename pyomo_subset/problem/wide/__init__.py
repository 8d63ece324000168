"""Problems that keep their columns instead of compressing them to a square factor."""
