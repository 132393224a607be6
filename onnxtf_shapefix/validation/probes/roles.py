"""The old place of shapes.roles."""

from ...shapes.roles import Role, batch_dims, empty_dims, find_roles

__all__ = ["Role", "batch_dims", "empty_dims", "find_roles"]
