"""A cube as the engine reads it: opened, selected and summed."""
