"""The tree of jobs at one time, with failure policies on its edges."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes

from flowsim.record.format import STATES
from flowsim.results.focus import Focus
from flowsim.results.folding import folding_note
from flowsim.results.plots import style
from flowsim.results.plots.gantt import folded
from flowsim.results.plots.load import job_spans
from flowsim.results.text import tally
from flowsim.support.markup import shortened
from flowsim.support.times import readable

# In fractions of the axes' width.
_WIDEST_INDENT = 0.18
_ALL_INDENTS = 0.4
_BOX = 0.03
_GAP = 0.008


def tree(focus: Focus, time: int, ax: Axes | None) -> Axes:
    groups = folded(focus)
    ax = style.axes(ax, len(groups))
    spans = job_spans(focus)
    current = spans.where((spans.start <= time) & (time < spans.end))
    deepest = max([1, *(group.depth for group in groups)])
    has_policies = any(group.policy for group in groups)
    indent = min(_WIDEST_INDENT if has_policies else 2 * _BOX, _ALL_INDENTS / deepest)
    last_at_depth: dict[int, int] = {}
    texts, seen = [], list[str]()
    parts = current.by_row([group.jobs for group in groups])
    for y, (group, part) in enumerate(zip(groups, parts, strict=True)):
        x, policy = group.depth * indent, (group.policy or "").removesuffix("OnFailure")
        last_at_depth[group.depth] = y
        words = [group.label]
        if group.depth:
            joint, above = x - indent + min(_BOX, indent) / 2, last_at_depth[group.depth - 1]
            ax.plot([joint, joint, x], [above, y, y], color="#999999", lw=1, zorder=1)
            if policy and indent == _WIDEST_INDENT:
                ax.text(x - _GAP, y - 0.08, policy, ha="right", va="bottom", fontsize=7.5)
            elif policy:
                words.append(f"[{policy}]")
        counts = Counter({STATES[c]: int(n) for c, n in enumerate(np.bincount(part.state)) if n})
        ax.barh(y, _BOX, 0.62, x, color="white", edgecolor="#999999", lw=0.6, zorder=2)
        left = x
        for state, count in counts.items():
            width = _BOX * count / len(group.jobs)
            ax.barh(y, width, 0.62, left, color=style.COLOURS[state], zorder=3)
            left += width
        seen += counts
        states = next(iter(counts), "not added yet")
        if len(counts) > 1:
            states = tally(Counter(dict(counts.most_common(2))))
        if len(counts) > 2:
            states += ", …"
        if setbacks := group.setbacks - counts:  # without the failures that are counted already
            states += f" ({tally(setbacks)})"
        room = max(style.characters(ax, 0.85 * (1 - x)) - len(states) - 2, 12)
        line = f"{shortened(' '.join(words), room)}: {states}"
        texts.append(ax.text(x + _BOX + _GAP, y, line, va="center", fontsize=9, clip_on=True))
    style.as_typed(texts)
    ax.set(xlim=(0, 1), ylim=(max(len(groups), 1) - 0.4, -0.7))
    ax.set_axis_off()
    note = style.notes(focus.note, folding_note(groups))
    return style.finish(ax, f"At {readable(time)}", note, style.swatches(seen))
