"""Reading a fitted model: importance, partial dependence, coordinate functions and the tree table."""
