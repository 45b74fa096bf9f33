"""The rules of each framework, one file for each. Only NumPy is imported before it is needed."""
