"""Write the model once, for one device."""
