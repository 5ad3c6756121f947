"""What `explain()` returns."""

from dataclasses import dataclass

from zeropoint.quant import Spec


@dataclass(frozen=True)
class Step:
    """One kernel, and the nodes that it computes."""

    kernel: str
    #: The operators' names, in the order in which they apply.
    nodes: tuple[str, ...]
    reason: str
    #: The name and description of the tensor that the step writes.
    output: str
    spec: Spec


class Explanation(tuple[Step, ...]):
    """The steps of a program in order. It prints as a table."""

    def __str__(self) -> str:
        rows = [("#", "kernel", "nodes", "result", "reason")]
        for i, step in enumerate(self):
            result = str(Spec(step.spec.shape, step.spec.dtype))
            rows.append((str(i), step.kernel, " + ".join(step.nodes), result, step.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__
