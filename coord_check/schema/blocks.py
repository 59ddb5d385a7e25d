"""Naming repeated blocks as families, so that models of different depths have the same rows."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import pandas as pd

from ..._base.names import module_of, parent_of

NUMBER = re.compile(r"\d+(?=[.:]|$)")
OUTPUTS = ("activation", "change", "eval_activation", "attention")


class Blocks(NamedTuple):
    """
    Attributes:
        members: The real names behind each family.
        singles: What only a fixed number of blocks hold, as dense layers before mixtures do.
    """

    members: dict[str, list[str]]
    singles: frozenset[str] = frozenset()
    depths: tuple[float, ...] = ()


def pool_blocks(frame: pd.DataFrame, axis: str) -> tuple[pd.DataFrame, Blocks]:
    """Give each repeated layer one starred name at every depth.

    A family's outputs are those of one member, its size is the sum over the members, and its other
    quantities are their mean.
    """
    names = _pooled_names(frame[[axis, "module"]].rename(columns={axis: "depth"}))
    repeated = names[names["repeated"]]
    deepest = repeated[repeated["depth"] == names["depth"].max()]
    members = deepest.groupby("pooled", sort=False)["module"].agg(list).to_dict()
    counts = repeated.groupby(["pooled", "depth"]).size().unstack().dropna()
    series = list(map(tuple, counts.to_numpy().tolist()))

    rows = frame.merge(names.rename(columns={"depth": axis}), on=[axis, "module"])
    rows = rows.assign(module=rows["pooled"])
    rows = rows[rows["stands_for_family"] | ~rows["quantity"].isin(OUTPUTS) | rows["l1"].isna()]
    depths = max(series, key=series.count, default=())
    return pooled_rows(rows, axis, summed=("size",)), Blocks(members, _singles(names), depths)


def _singles(names: pd.DataFrame) -> frozenset[str]:
    """Most of what lies beside them is repeated. Not so with a stem in the same list as blocks."""
    listed = names[names["family"] != names["module"]]
    starts = zip(listed["module"], listed["family"].str.find("*"), strict=True)
    holders = pd.Series([name[: name.find(".", at) + 1] for name, at in starts], listed.index)
    share = listed["repeated"].groupby([listed["depth"], holders]).transform("mean")
    return frozenset(listed["pooled"][(share > 0.5) & (holders != "") & ~listed["repeated"]])


def pooled_rows(rows: pd.DataFrame, axis: str, summed: tuple[str, ...]) -> pd.DataFrame:
    """One row for those that share a name: their mean, or their sum for these quantities."""
    keys = [axis, "seed", "t", "quantity", "module", "call"]
    l1 = rows["l1"].fillna(float("inf")).groupby([rows[key] for key in keys], sort=False)
    pooled = l1.agg(["mean", "sum"]).reset_index()
    return pooled[keys].assign(
        l1=pooled["mean"].mask(pooled["quantity"].isin(summed), pooled["sum"])
    )


def _pooled_names(frame: pd.DataFrame) -> pd.DataFrame:
    names = frame[["depth", "module"]].drop_duplicates()
    names = names.assign(family=_families(names))
    at_depth = names.groupby(["family", "depth"])["module"]
    rank, count = at_depth.cumcount(), at_depth.transform("size")
    fewest, most = (count.groupby(names["family"]).transform(end) for end in ("min", "max"))
    repeated = most > fewest
    # A layer after the blocks of a Sequential changes its number, but not its rank in the family.
    first = names.groupby([names["family"], rank])["module"].transform("first")
    # The last block's output is the whole stream. But the layers inside it read the work of half
    # the blocks at depth 2 and of nearly all at depth 32, which would look like growth. So those
    # are taken from the block that starts as far down as the shallowest model's last one.
    modules = names["module"].map(module_of)
    outer = {parent_of(parent_of(module)) for module in modules.unique()}
    is_block = names["family"].map(module_of).str.endswith("*") & modules.isin(outer)
    chosen = (count - 1).where(is_block, count * (fewest - 1) // fewest)
    return names.assign(
        pooled=names["family"].where(repeated, first),
        repeated=repeated,
        stands_for_family=~repeated | (rank == chosen),
    )


def _families(names: pd.DataFrame) -> pd.Series:
    """Each name with a star for its first number that runs higher at one depth than at another."""
    numbers = {name: list(NUMBER.finditer(name)) for name in names["module"].unique()}
    children = {
        (name[: number.start()], number[0], depth)
        for depth, name in zip(names["depth"], names["module"], strict=True)
        for number in numbers[name]
    }
    counts = defaultdict(set)
    for (stack, _), count in Counter((stack, depth) for stack, _, depth in children).items():
        counts[stack].add(count)

    def starred(name: str) -> str:
        varying = (n for n in numbers[name] if len(counts[name[: n.start()]]) > 1)
        return next((f"{name[: n.start()]}*{name[n.end() :]}" for n in varying), name)

    return names["module"].map(starred)
