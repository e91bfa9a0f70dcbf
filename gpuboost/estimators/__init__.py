"""The scikit-learn face: parameters, input checks and labels."""
