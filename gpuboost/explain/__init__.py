"""Reading a fitted model. Everything here takes a `Model`, and speaks of raw scores and of the user's columns.

trees.py               importances and the tree table, which come straight from the nodes
dependence.py          partial dependence, by walking the trees or by averaging over rows
grids.py               the values that a column is set to for that, and where they go at a split
coordinates.py         a model without interactions as one step function for each column
shapley.py             exact TreeSHAP: the method, and the tables that the kernels walk
for_shap.py            those values in the shap library's container
pair_walks.py          the same method for two players at once
interaction_cells.py   how its results add up to interaction values over the user's columns
interactions.py        each row's matrix of those, and the strongest pairs
"""
