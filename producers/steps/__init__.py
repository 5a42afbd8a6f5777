"""The steps that objectives are made of."""
