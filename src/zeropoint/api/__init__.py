"""The public interface: arrays, operators, programs and models."""
