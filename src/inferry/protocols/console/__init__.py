"""The page at `/`, which shows the models and lets a user try them."""
