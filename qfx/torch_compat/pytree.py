"""torch's pytree functions, which have no public module in torch 2.11."""

from torch.utils._pytree import tree_all, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_all", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]
