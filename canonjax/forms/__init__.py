"""Structures of a model: which entries are fixed, free or tied."""

from canonjax.forms.canonical import free, ljung, type1, type2, type3
from canonjax.forms.form import Form

__all__ = ["Form", "free", "ljung", "type1", "type2", "type3"]
