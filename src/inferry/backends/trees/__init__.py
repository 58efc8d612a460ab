"""Models that take the rows of a table: XGBoost's, LightGBM's and scikit-learn's."""
