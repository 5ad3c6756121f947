"""Instruction sets: what each can do, and which ones this machine runs."""

from .host import host_targets, resolve_target
from .targets import Dot, Target

__all__ = ["Dot", "Target", "host_targets", "resolve_target"]
