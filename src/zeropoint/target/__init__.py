"""Instruction sets: what each can do, and which ones this machine runs."""

from .host import Cpu, host_cpu, host_targets, portable_target, resolve_target
from .targets import Dot, Target

__all__ = ["Cpu", "Dot", "Target", "host_cpu", "host_targets", "portable_target", "resolve_target"]
