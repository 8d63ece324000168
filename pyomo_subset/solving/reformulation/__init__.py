"""The scaled working model that is passed to a solver instead of the user's model."""
