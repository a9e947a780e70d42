"""Applying a fitted model to images: the plan, the tile grid and the predictor."""
