"""Reading a fitted model: importance, partial dependence, coordinate functions, SHAP and the tree table."""
