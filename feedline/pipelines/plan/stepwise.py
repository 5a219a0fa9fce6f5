"""Reading several steps at once, though some stages must be given one at a time."""

from feedline.contract.codec_adapter import Codecs
from feedline.contract.request import ALL_FIELDS, Request
from feedline.core.batch import Batch, Indices, cut
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.transform import Transform, is_stage_without_partners
from feedline.pipelines.plan.node import Node, only_reorders
from feedline.pipelines.plan.tree import code_of, running


def may_read_ahead(node: Node) -> bool:
    """Whether every node's code may run before the step that needs its result.

    Code that is neither row-wise nor thread-safe may not. It is often a model, which training
    changes between steps.
    """
    return all(each.code.row_wise or each.code.thread_safe for each in running(node))


def read_steps(node: Node, positions: Indices, step_rows: int, request: Request) -> list[Batch]:
    """A batch for each step, as separate reads would give them.

    Stages that are not row-wise run once for each step. All that comes before them is read at once.

    The row of an error is not to be relied on.
    """
    spans = [slice(start, start + step_rows) for start in range(0, len(positions), step_rows)]
    if len(spans) > 1 and code_of(node).row_wise:
        batch = node.read(positions, request)
        return [cut(batch, span) for span in spans]
    if len(spans) > 1 and is_stage_without_partners(node):
        return _through_stage(node, positions, spans, request)
    if only_reorders(node):
        return read_steps(node.parent, node.locate(positions), step_rows, request)
    return [node.read(positions[span], request) for span in spans]


def _through_stage(
    node: Transform, positions: Indices, spans: list[slice], request: Request
) -> list[Batch]:
    (parent, needed), step_rows = node.input_for(request), spans[0].stop
    wants_all = request.fields is ALL_FIELDS and not request.forms
    if node.stage.traits.for_steps and wants_all and not node.fusion and code_of(parent).row_wise:
        batch = parent.read(positions, needed)
        if written := node.stage.for_steps(batch, row_keys(node.key, positions), step_rows):
            others = {name: column for name, column in batch.items() if name not in written[0]}
            others, order = request.fitted(others, Codecs()), dict.fromkeys(batch)
            return [order | cut(others, s) | new for s, new in zip(spans, written, strict=True)]
        parts = [cut(batch, span) for span in spans]
    else:
        parts = read_steps(parent, positions, step_rows, needed)
    return [node.finish(b, positions[s], request) for b, s in zip(parts, spans, strict=True)]
