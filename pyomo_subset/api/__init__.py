"""The one-call functions, and the registration of the solver names."""
